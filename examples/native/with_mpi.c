// A round trip through the C interface, with a process for each rank: mpirun -n 4 with_mpi
//
// It runs on the CPU. For GPUs, name a device and take the arrays from cudaMalloc.
#include <fanfold/fanfold.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 100, kHidden = 64, kTopK = 2, kLocalExperts = 4 };

static int all_gather(const void* mine, void* all, size_t num_bytes, void* communicator) {
  const int count = (int)num_bytes;
  return MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, *(MPI_Comm*)communicator);
}

static void check(fanfold_status status) {
  if (status == FANFOLD_OK) return;
  fprintf(stderr, "fanfold: %s\n", fanfold_last_error());
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

// Expert e multiplies its rows by e.
static void run_experts(const fanfold_plan* plan, int rank, float* rows) {
  const int32_t* offsets = fanfold_plan_offsets(plan);
  for (int i = 0, expert = 0; expert < kLocalExperts; ++expert) {
    for (; i < offsets[expert] * kHidden; ++i) rows[i] *= (float)(rank * kLocalExperts + expert);
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  int rank = 0;
  int num_ranks = 0;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &num_ranks);

  const fanfold_group_options options = {.device = FANFOLD_CPU};
  fanfold_group* group = NULL;
  check(fanfold_group_create(rank, num_ranks, all_gather, &world, &options, &group));

  const int num_experts = num_ranks * kLocalExperts;
  static float x[kTokens][kHidden];
  static float y[kTokens][kHidden];
  static int32_t ids[kTokens][kTopK];
  for (int token = 0; token < kTokens; ++token) {
    for (int i = 0; i < kHidden; ++i) x[token][i] = (float)(rank + token + i);
    for (int k = 0; k < kTopK; ++k) ids[token][k] = (7 * token + 5 * k + rank) % num_experts;
  }

  const fanfold_routing routing = {.ids = ids,
                                   .id_bytes = sizeof(int32_t),
                                   .num_tokens = kTokens,
                                   .top_k = kTopK,
                                   .num_experts = num_experts};
  int64_t plan_bytes = 0;
  check(fanfold_plan_bytes(group, &routing, &plan_bytes));
  void* storage = malloc(plan_bytes);
  fanfold_plan* plan = NULL;
  check(fanfold_plan_create(group, &routing, storage, NULL, &plan));

  float* rows = malloc(fanfold_plan_num_rows(plan) * kHidden * sizeof(float));
  check(fanfold_dispatch(group, plan, FANFOLD_FLOAT32, kHidden, x, rows, NULL));
  run_experts(plan, rank, rows);
  check(fanfold_combine(group, plan, FANFOLD_FLOAT32, kHidden, rows, NULL, y, NULL));
  check(fanfold_group_check(group, NULL));

  int wrong = 0;
  for (int token = 0; token < kTokens; ++token) {
    const float factor = (float)(ids[token][0] + ids[token][1]);
    for (int i = 0; i < kHidden; ++i) wrong += y[token][i] != factor * x[token][i];
  }
  printf("rank %d served %lld rows, and has %d wrong elements\n", rank,
         (long long)fanfold_plan_num_rows(plan), wrong);

  free(rows);
  fanfold_plan_destroy(plan);
  free(storage);
  fanfold_group_destroy(group);
  MPI_Finalize();
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
