// fanfold's C interface: groups, dispatch and combine. group.hpp says what each call does.
#ifndef FANFOLD_FANFOLD_H
#define FANFOLD_FANFOLD_H

// NOLINTBEGIN(modernize-*): this is C
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fanfold_status {
  FANFOLD_OK,
  /// This rank refused the call. The group goes on if all ranks did.
  FANFOLD_INVALID_ARGUMENT,
  // These four reach every rank and end the group.
  FANFOLD_ROUTING_ERROR,
  FANFOLD_MISMATCH_ERROR,
  FANFOLD_CAPACITY_ERROR,
  FANFOLD_PEER_TIMEOUT,
  /// The platform failed.
  FANFOLD_ERROR,
} fanfold_status;

/// The cause of this thread's latest failure. It lasts until the next.
const char* fanfold_last_error(void);

typedef struct fanfold_group fanfold_group;
typedef struct fanfold_plan fanfold_plan;

/// Fills `all` with the `num_bytes` of every rank's `mine`, in rank order. Returns 0 on success.
typedef int (*fanfold_all_gather)(const void* mine, void* all, size_t num_bytes, void* context);

#define FANFOLD_CPU (-1)

/// Zero stands for the default in all but `device`.
typedef struct fanfold_group_options {
  /// A CUDA device, or FANFOLD_CPU.
  int device;
  int sms;
  double timeout_seconds;
  int64_t window_bytes;
  int domain_size;
  /// Not used: a group starts NCCL by itself.
  void* nccl;
  /// sizeof(fanfold_group_options), which later versions read to tell which fields follow. Zero
  /// means that none does.
  size_t size;
} fanfold_group_options;

/// Collective. `all_gather` is used only during this call.
fanfold_status fanfold_group_create(int rank, int num_ranks, fanfold_all_gather all_gather,
                                    void* context, const fanfold_group_options* options,
                                    fanfold_group** group);
/// Waits for queued calls and for `stream`, and returns what they reported.
fanfold_status fanfold_group_check(fanfold_group* group, void* stream);
/// Waits for queued calls. It does not involve the peers.
void fanfold_group_destroy(fanfold_group* group);

typedef struct fanfold_routing {
  /// [num_tokens, top_k] in the device's memory. -1 means no expert.
  const void* ids;
  /// 4 or 8.
  int id_bytes;
  int64_t num_tokens;
  int64_t top_k;
  int64_t num_experts;
  /// Zero stands for 1.
  int64_t pad_multiple;
  /// Without one, planning waits for the exact row count. With one, a CUDA graph can capture it.
  int has_capacity;
  int64_t capacity;
} fanfold_routing;

fanfold_status fanfold_plan_bytes(fanfold_group* group, const fanfold_routing* routing,
                                  int64_t* num_bytes);
/// Collective. `storage` is that many bytes of the device's memory, aligned to 16, and must outlive
/// the plan's calls. `stream` is a cudaStream_t, here and below; the CPU ignores it.
fanfold_status fanfold_plan_create(fanfold_group* group, const fanfold_routing* routing,
                                   void* storage, void* stream, fanfold_plan** plan);
/// The rows of this rank's arrays, padding included. For a null plan this gives -1, the next two
/// give null, and all set the last error.
int64_t fanfold_plan_num_rows(const fanfold_plan* plan);
/// For each local expert, in the storage: its rows, and the end of its padded segment.
const int64_t* fanfold_plan_tokens_per_expert(const fanfold_plan* plan);
const int32_t* fanfold_plan_offsets(const fanfold_plan* plan);
void fanfold_plan_destroy(fanfold_plan* plan);

typedef enum fanfold_dtype {
  /// Any other type. Only dispatch takes it, with a width in bytes.
  FANFOLD_BYTES,
  FANFOLD_BFLOAT16,
  FANFOLD_FLOAT16,
  FANFOLD_FLOAT32,
} fanfold_dtype;

/// From `tokens`, [num_tokens, width], to `rows`, [num_rows, width].
fanfold_status fanfold_dispatch(fanfold_group* group, const fanfold_plan* plan, fanfold_dtype dtype,
                                int64_t width, const void* tokens, void* rows, void* stream);
/// The other way. `weights` is [num_tokens, top_k], or null.
fanfold_status fanfold_combine(fanfold_group* group, const fanfold_plan* plan, fanfold_dtype dtype,
                               int64_t width, const void* rows, const float* weights, void* tokens,
                               void* stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif
