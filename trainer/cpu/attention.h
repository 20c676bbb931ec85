/* Attention in tiles that stay in a core's cache, one head of one segment at a time. */
#pragma once

#include "trainer/cpu/cpu.h"

size_t cpu_attention_workspace(const struct cpu *cpu, const struct workload *workload);

void cpu_attention_forward(struct device *device, const struct attention *attention);
void cpu_attention_backward(struct device *device, const struct attention *attention,
                            struct matrix d_out, struct matrix dq, struct matrix dk,
                            struct matrix dv);
