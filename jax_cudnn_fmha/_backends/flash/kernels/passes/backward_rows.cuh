// Selects what the backward kernel's loop runs on: whole tiles of queries, or gathered ones. Each
// of the two defines BackwardArguments, BackwardTask, SharedStart, StepNote, QueryPlace and
// BackwardRows.
#pragma once
#ifdef FMHA_GATHERS
#include "sparse/backward.cuh"
#else
#include "passes/backward.cuh"
#endif
