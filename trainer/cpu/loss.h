/* The head and its cross-entropy, as one op. */
#pragma once

#include "trainer/cpu/cpu.h"

size_t cpu_loss_workspace(const struct cpu *cpu, const struct workload *workload);

void cpu_head_loss(struct device *device, struct linear *head, struct matrix x,
                   const int32_t *targets, bool backward, double *loss);
