/* The CPU backend's collectives, on Gloo over TCP. */
#pragma once

#include "trainer/ops/comm.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const struct comm_ops gloo_comm;

#ifdef __cplusplus
}
#endif
