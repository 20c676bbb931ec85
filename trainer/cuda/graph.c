#include "trainer/cuda/graph.h"

#include <assert.h>
#include <stdlib.h>

enum { MAX_ENGINES = 16, ALIGNMENT_BYTES = 16 };

typedef cudnnBackendDescriptor_t descriptor;

struct graph {
    descriptor owned[GRAPH_MAX_DESCRIPTORS], operations[GRAPH_MAX_OPERATIONS], plan;
    int64_t arguments[GRAPH_MAX_ARGUMENTS];
    int owned_count, operation_count, argument_count;
    bool failed;
    struct error error;
};

int graph_status(cudnnStatus_t status, struct error *error)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return 0;
    char detail[512] = "";
    cudnnGetLastErrorString(detail, sizeof detail);
    return error_set(error, "%s (%s)", cudnnGetErrorString(status), detail);
}

/* A success clears an earlier failure, which only the search for an engine goes on from. */
static void note(struct graph *graph, cudnnStatus_t status)
{
    graph->failed = graph_status(status, &graph->error) < 0;
}

static descriptor create(struct graph *graph, cudnnBackendDescriptorType_t type)
{
    assert(graph->owned_count < GRAPH_MAX_DESCRIPTORS);
    descriptor made = NULL;
    if (!graph->failed)
        note(graph, cudnnBackendCreateDescriptor(type, &made));
    if (made)
        graph->owned[graph->owned_count++] = made;
    return made;
}

static void set_many(struct graph *graph, descriptor of, cudnnBackendAttributeName_t name,
                     cudnnBackendAttributeType_t type, int64_t count, const void *values)
{
    if (!graph->failed)
        note(graph, cudnnBackendSetAttribute(of, name, type, count, values));
}

static void set(struct graph *graph, descriptor of, cudnnBackendAttributeName_t name,
                cudnnBackendAttributeType_t type, const void *value)
{
    set_many(graph, of, name, type, 1, value);
}

/* Does nothing for one that is left out. */
static void attach(struct graph *graph, descriptor of, cudnnBackendAttributeName_t name,
                   descriptor other)
{
    if (other)
        set(graph, of, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &other);
}

static descriptor finalize(struct graph *graph, descriptor made)
{
    if (!graph->failed)
        note(graph, cudnnBackendFinalize(made));
    return made;
}

static void add_operation(struct graph *graph, descriptor operation)
{
    assert(graph->operation_count < GRAPH_MAX_OPERATIONS);
    graph->operations[graph->operation_count++] = finalize(graph, operation);
}

struct graph *graph_start(void)
{
    return xcalloc(1, sizeof(struct graph));
}

void graph_destroy(struct graph *graph)
{
    while (graph && graph->owned_count)
        cudnnBackendDestroyDescriptor(graph->owned[--graph->owned_count]);
    free(graph);
}

struct tensor graph_tensor(struct graph *graph, struct tensor_spec spec)
{
    bool is_virtual = spec.argument == 0;
    int64_t id = is_virtual ? GRAPH_MAX_ARGUMENTS + graph->owned_count : spec.argument;
    if (!is_virtual)
        graph->arguments[graph->argument_count++] = id;
    descriptor made = create(graph, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    set(graph, made, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &spec.type);
    set_many(graph, made, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 4, spec.extent.sizes);
    set_many(graph, made, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 4, spec.extent.strides);
    set(graph, made, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &id);
    set(graph, made, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64,
        &(int64_t){ALIGNMENT_BYTES});
    set(graph, made, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, &is_virtual);
    set(graph, made, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &spec.on_host);
    attach(graph, made, CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, spec.offsets.descriptor);
    return (struct tensor){finalize(graph, made), spec.extent};
}

static const cudnnDataType_t f32 = CUDNN_DATA_FLOAT;

struct tensor graph_product(struct graph *graph, struct tensor a, struct tensor b,
                            struct product_sizes sizes, struct tensor out)
{
    descriptor how = create(graph, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    set(graph, how, CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &f32);
    descriptor made = create(graph, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_DESC, finalize(graph, how));
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, sizes.m.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, sizes.n.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, sizes.k.descriptor);
    add_operation(graph, made);
    return out;
}

struct tensor graph_pointwise(struct graph *graph, struct pointwise operation, struct tensor out)
{
    descriptor how = create(graph, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    set(graph, how, CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, &operation.mode);
    set(graph, how, CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, &operation.math);
    if (operation.mode == CUDNN_POINTWISE_GEN_INDEX)
        set(graph, how, CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, &operation.axis);
    descriptor made = create(graph, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    attach(graph, made, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, finalize(graph, how));
    attach(graph, made, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, operation.x.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, operation.b.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_POINTWISE_TDESC, operation.condition.descriptor);
    add_operation(graph, made);
    return out;
}

struct tensor graph_reduce(struct graph *graph, cudnnReduceTensorOp_t mode, struct tensor x,
                           struct tensor out)
{
    descriptor how = create(graph, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    set(graph, how, CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &f32);
    set(graph, how, CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, &mode);
    descriptor made = create(graph, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    attach(graph, made, CUDNN_ATTR_OPERATION_REDUCTION_DESC, finalize(graph, how));
    attach(graph, made, CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.descriptor);
    add_operation(graph, made);
    return out;
}

struct tensor graph_reshape(struct graph *graph, struct tensor x, struct tensor out)
{
    descriptor made = create(graph, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
    attach(graph, made, CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor);
    attach(graph, made, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out.descriptor);
    add_operation(graph, made);
    return out;
}

/* Returns how many there are, the best first. */
static int64_t find_engines(struct graph *graph, struct graph_target target,
                            descriptor engines[MAX_ENGINES])
{
    descriptor whole = create(graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    set_many(graph, whole, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
             graph->operation_count, graph->operations);
    if (target.handle)
        set(graph, whole, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &target.handle);
    descriptor search = create(graph, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    attach(graph, search, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, finalize(graph, whole));
    set(graph, search, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE,
        &(cudnnBackendHeurMode_t){CUDNN_HEUR_MODE_A});
    attach(graph, search, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, target.description);
    finalize(graph, search);
    for (int i = 0; i < MAX_ENGINES; i++)
        engines[i] = create(graph, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t count = 0;
    if (!graph->failed)
        note(graph,
             cudnnBackendGetAttribute(search, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                      CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_ENGINES, &count, engines));
    return count < MAX_ENGINES ? count : MAX_ENGINES;
}

static void check_workspace(struct graph *graph, descriptor engine, size_t workspace_bytes)
{
    int64_t needed = 0, count;
    note(graph, cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE,
                                         CUDNN_TYPE_INT64, 1, &count, &needed));
    if ((size_t)needed > workspace_bytes) {
        graph->failed = true;
        error_write(&graph->error, "it needs %zu bytes of workspace, and %zu were planned",
                    (size_t)needed, workspace_bytes);
    }
}

static void compile(struct graph *graph, struct graph_target target, descriptor engine)
{
    descriptor plan = graph->plan = create(graph, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    attach(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
    if (target.handle)
        set(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &target.handle);
    attach(graph, plan, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, target.description);
    finalize(graph, plan);
}

int graph_finish(struct graph *graph, struct graph_target target, size_t workspace_bytes,
                 struct error *error)
{
    descriptor engines[MAX_ENGINES];
    int64_t count = find_engines(graph, target, engines);
    if (graph->failed)
        return error_set(error, "%s", graph->error.text);
    error_write(error, "it has no engine for this");
    for (int i = 0; i < count; i++) {
        check_workspace(graph, engines[i], workspace_bytes);
        compile(graph, target, engines[i]);
        if (!graph->failed)
            return 0;
        if (i == 0)
            *error = graph->error;
    }
    return -1;
}

int graph_run(const struct graph *graph, cudnnHandle_t handle,
              void *const pointers[GRAPH_MAX_ARGUMENTS], void *workspace, struct error *error)
{
    void *used[GRAPH_MAX_ARGUMENTS];
    for (int i = 0; i < graph->argument_count; i++)
        used[i] = pointers[graph->arguments[i]];
    struct graph *call = graph_start();
    descriptor pack = create(call, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    set(call, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &workspace);
    set_many(call, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
             graph->argument_count, used);
    set_many(call, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64,
             graph->argument_count, graph->arguments);
    finalize(call, pack);
    if (!call->failed)
        note(call, cudnnBackendExecute(handle, graph->plan, pack));
    int result = call->failed ? error_set(error, "%s", call->error.text) : 0;
    graph_destroy(call);
    return result;
}
