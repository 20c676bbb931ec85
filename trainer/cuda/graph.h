/* Graphs of four-dimensional tensors, through cuDNN's backend API. While a graph is being built,
 * the first failure sticks and graph_finish returns it. */
#pragma once

#include <cudnn.h>
#include <stdbool.h>

#include "base/error.h"

enum { GRAPH_MAX_ARGUMENTS = 32, GRAPH_MAX_OPERATIONS = 64, GRAPH_MAX_DESCRIPTORS = 256 };

/* The device to build for: a handle, or where there is no GPU a description of one. */
struct graph_target {
    cudnnHandle_t handle;
    cudnnBackendDescriptor_t description;
};

struct extent {
    int64_t sizes[4], strides[4];
};

struct tensor {
    cudnnBackendDescriptor_t descriptor; /* NULL for an optional one that is left out */
    struct extent extent;
};

struct tensor_spec {
    int argument; /* its index in graph_run's pointers; 0 for a tensor that is never stored */
    cudnnDataType_t type;
    struct extent extent;
    struct tensor offsets; /* of a ragged tensor: where each batch entry starts, in elements */
    bool on_host;
};

/* The true sizes of each batch entry's product; each is optional. */
struct product_sizes {
    struct tensor m, n, k;
};

struct graph;

NEVER_NULL struct graph *graph_start(void);
/* Accepts NULL. */
void graph_destroy(struct graph *graph);

struct tensor graph_tensor(struct graph *graph, struct tensor_spec spec);

/* Each operation returns `out`. */
struct tensor graph_product(struct graph *graph, struct tensor a, struct tensor b,
                            struct product_sizes sizes, struct tensor out);
struct pointwise {
    cudnnPointwiseMode_t mode;
    cudnnDataType_t math;
    struct tensor x, b, condition;
    int64_t axis;
};
struct tensor graph_pointwise(struct graph *graph, struct pointwise operation, struct tensor out);
struct tensor graph_reduce(struct graph *graph, cudnnReduceTensorOp_t mode, struct tensor x,
                           struct tensor out);
struct tensor graph_reshape(struct graph *graph, struct tensor x, struct tensor out);

/* Compiles the best of cuDNN's engines that needs no more workspace than this. */
int graph_finish(struct graph *graph, struct graph_target target, size_t workspace_bytes,
                 struct error *error);
int graph_run(const struct graph *graph, cudnnHandle_t handle,
              void *const pointers[GRAPH_MAX_ARGUMENTS], void *workspace, struct error *error);

/* Returns 0 for success, or -1 with cuDNN's own account of the failure. */
int graph_status(cudnnStatus_t status, struct error *error);
