"""The functions that users pass as `score_mod` and `mask_mod`."""
