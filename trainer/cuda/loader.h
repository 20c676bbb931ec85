/* Streams weights from a mapped file to the GPU, through two small pinned buffers. */
#pragma once

#include "trainer/cuda/gpu.h"

struct loader *loader_create(struct gpu *gpu);
void loader_destroy(struct gpu *gpu);

/* `from` has the rows and columns of `to`, without gaps. */
void loader_send(struct gpu *gpu, struct host_array from, struct matrix to);
