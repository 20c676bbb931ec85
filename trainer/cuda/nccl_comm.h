#pragma once

#include "trainer/ops/comm.h"

extern const struct comm_ops nccl_comm;
