// The local steps of operations that NCCL relays. Each is a job of independent items, and none
// waits for anything. A thread group does one item: a thread on the host, and on a GPU a warp, or a
// thread if the job has kPerThread. So both backends run the same code.
//
// A thread group has:
//   kSize, lane(), sync()
//   number(count, has, take)   take(i, n) for each i, where n counts the earlier ones for which
//                              has() holds, or is -1 if it does not for i; returns how many
//   copy(to, from, bytes), sum(dtype, bytes, to, for_terms)    of at most kPieceBytes
//   raise_largest(), write_record(), read_record()             as in moe/records.cuh
#pragma once

#ifdef __CUDACC__
#define COMMD_JOB_CODE __device__
#else
#define COMMD_JOB_CODE
#endif
