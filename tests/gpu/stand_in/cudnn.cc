/* cuDNN's backend API, as an interpreter: it does each operation of a graph as written, for one
 * batch entry at a time, and knows nothing of attention. */
#include <cudnn.h>

#include <array>
#include <map>
#include <vector>

#include "tests/gpu/stand_in/stand_in.h"
#include "trainer/ops/element.h"

namespace
{

struct Descriptor {
    cudnnBackendDescriptorType_t type;
    std::map<int, std::vector<int64_t>> attributes; /* every value is widened */
    bool finalized;

    int64_t number(int name) const
    {
        auto found = attributes.find(name);
        return found == attributes.end() ? 0 : found->second[0];
    }

    const Descriptor *link(int name) const
    {
        return (const Descriptor *)number(name);
    }
};

using Tensor = const Descriptor *;
using Index = std::array<int64_t, 3>; /* within a batch entry */

Index last_three(Tensor tensor, int name)
{
    const std::vector<int64_t> &all = tensor->attributes.at(name);
    return {all.at(1), all.at(2), all.at(3)};
}

struct Values {
    Index sizes;
    std::vector<float> all;

    explicit Values(Tensor like)
        : sizes(last_three(like, CUDNN_ATTR_TENSOR_DIMENSIONS)), all(sizes[0] * sizes[1] * sizes[2])
    {
    }

    /* From a tensor whose sizes are multiples of these: broadcasting, or a group of heads. */
    float &at(Index i, Index of)
    {
        for (int axis = 0; axis < 3; axis++)
            if (sizes[axis] != of[axis])
                i[axis] = sizes[axis] == 1 ? 0 : i[axis] / (of[axis] / sizes[axis]);
        return all[(i[0] * sizes[1] + i[1]) * sizes[2] + i[2]];
    }

    template <typename Visit> void each(Visit visit)
    {
        float *value = all.data();
        for (Index i = {}; i[0] < sizes[0]; i[0]++)
            for (i[1] = 0; i[1] < sizes[1]; i[1]++)
                for (i[2] = 0; i[2] < sizes[2]; i[2]++)
                    visit(i, *value++);
    }

    template <typename Visit> void each_placed(Tensor like, Visit visit)
    {
        Index strides = last_three(like, CUDNN_ATTR_TENSOR_STRIDES);
        each([&](Index i, float &value) {
            visit(i[0] * strides[0] + i[1] * strides[1] + i[2] * strides[2], value);
        });
    }
};

float apply(int64_t mode, float x, float b, float condition)
{
    switch (mode) {
    case CUDNN_POINTWISE_ADD:
        return x + b;
    case CUDNN_POINTWISE_SUB:
        return x - b;
    case CUDNN_POINTWISE_MUL:
        return x * b;
    case CUDNN_POINTWISE_DIV:
        return x / b;
    case CUDNN_POINTWISE_EXP:
        return expf(x);
    case CUDNN_POINTWISE_LOG:
        return logf(x);
    case CUDNN_POINTWISE_CMP_LT:
        return x < b;
    case CUDNN_POINTWISE_CMP_GE:
        return x >= b;
    case CUDNN_POINTWISE_LOGICAL_AND:
        return x != 0 && b != 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
        return condition != 0 ? x : b;
    default:
        REQUIRE(mode == CUDNN_POINTWISE_IDENTITY);
        return x;
    }
}

struct Entry {
    const std::map<int64_t, void *> &pointers;
    int64_t number;
    std::map<Tensor, Values> known;

    void *pointer_of(Tensor tensor) const
    {
        void *pointer = pointers.at(tensor->number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
        if (tensor->number(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
            REQUIRE(!is_device_memory(pointer));
        else
            REQUIRE(is_device_memory(pointer) &&
                    (uintptr_t)pointer %
                            tensor->attributes.at(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)[0] ==
                        0);
        return pointer;
    }

    /* Calls visit(index in memory, value) for the elements that exist. */
    template <typename Visit> void each_stored(Tensor tensor, Values &values, Visit visit) const
    {
        bool is_shared = tensor->attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS)[0] == 1;
        int64_t first = is_shared ? 0 : number * tensor->number(CUDNN_ATTR_TENSOR_STRIDES);
        int64_t end = INT64_MAX;
        if (Tensor ragged = tensor->link(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC)) {
            REQUIRE(ragged->number(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_INT64);
            const int64_t *offsets = (const int64_t *)pointer_of(ragged);
            int64_t group = groups.count(tensor) ? groups.at(tensor) : 1;
            first = group * offsets[number];
            end = group * offsets[number + 1];
            REQUIRE(end > first);
        }
        values.each_placed(tensor, [&](int64_t place, float &value) {
            if (first + place < end)
                visit(first + place, value);
        });
    }

    Values &read(Tensor tensor)
    {
        auto [found, is_new] = known.try_emplace(tensor, tensor);
        if (!is_new)
            return found->second;
        const void *data = pointer_of(tensor);
        int64_t type = tensor->number(CUDNN_ATTR_TENSOR_DATA_TYPE);
        each_stored(tensor, found->second, [&](int64_t at, float &value) {
            value = type == CUDNN_DATA_INT32 ? (float)((const int32_t *)data)[at]
                                             : element_get(data, element_of(tensor), at);
        });
        return found->second;
    }

    static element_type element_of(Tensor tensor)
    {
        bool is_bf16 = tensor->number(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16;
        return is_bf16 ? ELEMENT_BF16 : ELEMENT_F32;
    }

    void write(Tensor tensor, Values values)
    {
        if (element_of(tensor) == ELEMENT_BF16)
            for (float &value : values.all)
                value = bf16_to_float(bf16_from_float(value));
        if (!tensor->number(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) {
            void *data = pointer_of(tensor);
            each_stored(tensor, values, [&](int64_t at, float value) {
                element_set(data, element_of(tensor), at, value);
            });
        }
        REQUIRE(known.emplace(tensor, std::move(values)).second);
    }

    int64_t size_of(const Descriptor &operation, int name, int64_t most)
    {
        int64_t size = operation.link(name) ? (int64_t)read(operation.link(name)).all[0] : most;
        REQUIRE(size > 0 && size <= most);
        return size;
    }

    void multiply(const Descriptor &operation)
    {
        Values &a = read(operation.link(CUDNN_ATTR_OPERATION_MATMUL_ADESC));
        Values &b = read(operation.link(CUDNN_ATTR_OPERATION_MATMUL_BDESC));
        Tensor out = operation.link(CUDNN_ATTR_OPERATION_MATMUL_CDESC);
        Values c(out);
        REQUIRE(a.sizes[2] == b.sizes[1] && c.sizes == (Index{a.sizes[0], a.sizes[1], b.sizes[2]}));
        int64_t m =
            size_of(operation, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, c.sizes[1]);
        int64_t n =
            size_of(operation, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, c.sizes[2]);
        int64_t k =
            size_of(operation, CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, a.sizes[2]);
        a.each([&](Index i, float factor) {
            if (i[1] >= m || i[2] >= k)
                return;
            const float *from = &b.at({i[0], i[2], 0}, {a.sizes[0], b.sizes[1], b.sizes[2]});
            float *to = &c.at({i[0], i[1], 0}, c.sizes);
            for (int64_t j = 0; j < n; j++)
                to[j] += factor * from[j];
        });
        write(out, std::move(c));
    }

    void pointwise(const Descriptor &operation)
    {
        const Descriptor *how = operation.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
        int64_t mode = how->number(CUDNN_ATTR_POINTWISE_MODE);
        int64_t axis = how->number(CUDNN_ATTR_POINTWISE_AXIS);
        Values &x = read(operation.link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC));
        auto optional = [&](int name) {
            return operation.link(name) ? &read(operation.link(name)) : &x;
        };
        Values *b = optional(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
        Values *condition = optional(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
        Tensor out = operation.link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
        Values y(out);
        REQUIRE(y.sizes == x.sizes && y.sizes == condition->sizes);
        y.each([&](Index i, float &value) {
            size_t at = &value - y.all.data();
            value = mode == CUDNN_POINTWISE_GEN_INDEX
                        ? (float)i[axis - 1]
                        : apply(mode, x.all[at], b->at(i, y.sizes), condition->all[at]);
        });
        write(out, std::move(y));
    }

    void reduce(const Descriptor &operation)
    {
        const Descriptor *how = operation.link(CUDNN_ATTR_OPERATION_REDUCTION_DESC);
        bool is_max = how->number(CUDNN_ATTR_REDUCTION_OPERATOR) == CUDNN_REDUCE_TENSOR_MAX;
        Values &x = read(operation.link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC));
        Tensor out = operation.link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
        Values y(out);
        y.all.assign(y.all.size(), is_max ? -INFINITY : 0);
        x.each([&](Index i, float value) {
            float &total = y.at(i, x.sizes);
            total = is_max ? fmaxf(total, value) : total + value;
        });
        write(out, std::move(y));
    }

    /* The same memory, seen through other strides. */
    void reshape(const Descriptor &operation)
    {
        Tensor in = operation.link(CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
        Tensor out = operation.link(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
        std::vector<float> memory(in->number(CUDNN_ATTR_TENSOR_STRIDES), NAN);
        read(in).each_placed(in, [&](int64_t place, float value) { memory.at(place) = value; });
        Values y(out);
        y.each_placed(out, [&](int64_t place, float &value) { value = memory.at(place); });
        write(out, std::move(y));
    }

    void run(const Descriptor &operation)
    {
        if (operation.type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            multiply(operation);
        else if (operation.type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
            pointwise(operation);
        else if (operation.type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
            reduce(operation);
        else
            reshape(operation);
    }

    /* A tensor that is summed over groups of heads has its ragged offsets scaled by their size. */
    std::map<Tensor, int64_t> groups;

    void note_groups(const Descriptor &operation)
    {
        if (Tensor x = operation.link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC))
            groups[x] = last_three(x, CUDNN_ATTR_TENSOR_DIMENSIONS)[0] /
                        last_three(operation.link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC),
                                   CUDNN_ATTR_TENSOR_DIMENSIONS)[0];
    }
};

int64_t widened(cudnnBackendAttributeType_t type, const void *values, int64_t at)
{
    switch (type) {
    case CUDNN_TYPE_BOOLEAN:
        return ((const bool *)values)[at];
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
        REQUIRE(((const Descriptor *const *)values)[at]->finalized);
        [[fallthrough]];
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_HANDLE:
        return ((const int64_t *)values)[at];
    default:
        return ((const int32_t *)values)[at];
    }
}

cudaStream_t stream_of_handle;

} // namespace

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor)
{
    *descriptor = (cudnnBackendDescriptor_t) new Descriptor{descriptorType, {}, false};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor)
{
    delete (Descriptor *)descriptor;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values)
{
    for (int64_t at = 0; at < count; at++)
        ((Descriptor *)descriptor)->attributes[name].push_back(widened(type, values, at));
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor)
{
    ((Descriptor *)descriptor)->finalized = true;
    return CUDNN_STATUS_SUCCESS;
}

/* A search finds one engine, a copy of itself, which needs no workspace. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t, int64_t *count,
                                       void *values)
{
    *count = 1;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS)
        **(Descriptor **)values = *(Descriptor *)descriptor;
    else
        *(int64_t *)values = 0;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack)
{
    enter_device(stream_of_handle);
    const auto &pack = ((const Descriptor *)variantPack)->attributes;
    const std::vector<int64_t> &ids = pack.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    std::map<int64_t, void *> pointers;
    for (size_t i = 0; i < ids.size(); i++)
        REQUIRE(pointers.emplace(ids[i], (void *)pack.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)[i])
                    .second);
    const Descriptor *graph = ((const Descriptor *)executionPlan)
                                  ->link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                  ->link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    const std::vector<int64_t> &operations = graph->attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    Tensor last_input = nullptr;
    for (int64_t operation : operations)
        if (Tensor a = ((const Descriptor *)operation)->link(CUDNN_ATTR_OPERATION_MATMUL_ADESC))
            last_input = a;
    REQUIRE(last_input);
    for (int64_t number = 0; number < last_input->number(CUDNN_ATTR_TENSOR_DIMENSIONS); number++) {
        Entry entry = {pointers, number, {}, {}};
        for (int64_t operation : operations)
            entry.note_groups(*(const Descriptor *)operation);
        for (int64_t operation : operations)
            entry.run(*(const Descriptor *)operation);
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle)
{
    *handle = (cudnnHandle_t)&stream_of_handle;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t streamId)
{
    stream_of_handle = streamId;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t)
{
    return CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion()
{
    return CUDNN_VERSION;
}

const char *cudnnGetErrorString(cudnnStatus_t)
{
    return "";
}

void cudnnGetLastErrorString(char *, size_t)
{
}
