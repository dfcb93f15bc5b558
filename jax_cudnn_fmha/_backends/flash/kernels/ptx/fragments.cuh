// How a warp holds 16 rows of an accumulator, on every GPU.
//
// Packed in pairs, its registers are in the order in which the next product takes its left operand.
#pragma once

#include "ptx/basics.cuh"

constexpr int kWarpRows = 16, kWarpgroupRows = 64;
// In shared memory, operands lie in panels. See common/tile.cuh.
constexpr int kPanelColumns = 64, kRowBytes = 2 * kPanelColumns;

// A thread holds entries of two rows. These place entry i among the 16 rows of its warp.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }

// One warp's product of 16 x 16 by 16 x 8, all in registers. It rounds as a warpgroup's does.
DEVICE void warp_mma(float (&d)[4], uint2 upper, uint2 lower, uint2 b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." FMHA_ELEMENT "." FMHA_ELEMENT
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}
