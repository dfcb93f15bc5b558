// The band: what causal masks, windows and varlen lengths leave visible.
#pragma once

// Row r sees the columns from r + low to r + high. Rows and columns past their count are padding.
struct Band {
  int rows, columns, low, high;
};
