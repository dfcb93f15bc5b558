// The fragment layout: how a warp's registers hold 16 rows of an MMA's accumulator, on every GPU.
//
// Packed in pairs, the registers are already in the layout of the next GEMM's left operand.
#pragma once

#include "ptx/basics.cuh"

constexpr int kWarpRows = 16, kWarpgroupRows = 64;
// In shared memory, an operand lies in panels of 64 columns. See common/tile.cuh.
constexpr int kPanelColumns = 64, kRowBytes = 2 * kPanelColumns;

// A thread holds entries of two of its warp's 16 rows. Its entry i is in row
// `lane_row(half_of(i))` and column `lane_column() + column_step(i)`.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_step(int i) { return i / 4 * 8 + i % 2; }
DEVICE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int lane_column() { return lane_index() % 4 * 2; }
