/* The calls of cuBLASLt that need a GPU. The descriptors are the real library's. */
#include <cublasLt.h>
#include <cuda_fp8.h>
#include <dnnl.h>

#include <vector>

#include "tests/gpu/stand_in/stand_in.h"
#include "trainer/ops/element.h"

namespace
{

template <typename Value, typename Getter, typename Of, typename Name>
Value attribute(Getter get, Of of, Name name)
{
    Value value;
    size_t written;
    REQUIRE(get(of, name, &value, sizeof value, &written) == CUBLAS_STATUS_SUCCESS);
    return value;
}

#define OF_LAYOUT(Value, name)                                                                     \
    attribute<Value>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_##name)
#define OF_PRODUCT(Value, name)                                                                    \
    attribute<Value>(cublasLtMatmulDescGetAttribute, computeDesc, CUBLASLT_MATMUL_DESC_##name)

/* Column-major. */
struct Matrix {
    const void *data;
    cudaDataType type;
    int64_t rows, columns, leading;

    Matrix(const void *at, cublasLtMatrixLayout_t layout, uint64_t promised_alignment)
        : data(at), type(OF_LAYOUT(cudaDataType, TYPE)), rows(OF_LAYOUT(int64_t, ROWS)),
          columns(OF_LAYOUT(int64_t, COLS)), leading(OF_LAYOUT(int64_t, LD))
    {
        REQUIRE(is_device_memory(data) && (uintptr_t)data % promised_alignment == 0);
        REQUIRE(rows > 0 && columns > 0 && leading >= rows);
    }

    bool is_fp8() const
    {
        return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2;
    }

    bool suits_fp8() const
    {
        return (uintptr_t)data % 16 == 0 && rows % 16 == 0 && leading % (is_fp8() ? 16 : 8) == 0;
    }

    element_type element() const
    {
        return type == CUDA_R_32F ? ELEMENT_F32 : ELEMENT_BF16;
    }

    float at(int64_t row, int64_t column) const
    {
        size_t index = column * leading + row;
        if (!is_fp8())
            return element_get(data, element(), index);
        auto kind = type == CUDA_R_8F_E4M3 ? __NV_E4M3 : __NV_E5M2;
        return f16_to_float(__nv_cvt_fp8_to_halfraw(((const uint8_t *)data)[index], kind).x);
    }

    /* Without gaps. */
    std::vector<float> widened() const
    {
        std::vector<float> all(rows * columns);
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = 0; row < rows; row++)
                all[column * rows + row] = at(row, column);
        return all;
    }
};

float scale_at(const float *scale, const Matrix &of)
{
    REQUIRE(!scale || (of.is_fp8() && is_device_memory(scale) && (uintptr_t)scale % 16 == 0));
    return scale ? *scale : 1;
}

char the_handle;

/* There are three algorithms, which differ in the time that they claim to take. */
constexpr double algorithm_ms[] = {3, 2, 4};
enum { ALGORITHM_NUMBER = 4, ALGORITHM_COLUMNS };

/* The last takes only the B that it was found for. */
bool takes(const cublasLtMatmulAlgo_t *algo, cublasLtMatrixLayout_t layout)
{
    return algo->data[ALGORITHM_NUMBER] + 1 < std::size(algorithm_ms) ||
           algo->data[ALGORITHM_COLUMNS] == OF_LAYOUT(uint64_t, COLS);
}

} // namespace

size_t cublasLtGetVersion()
{
    return setting("STAND_IN_CUBLASLT", CUBLAS_VERSION);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *lightHandle)
{
    *lightHandle = (cublasLtHandle_t)&the_handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t)
{
    return CUBLAS_STATUS_SUCCESS;
}

/* An algorithm remembers the alignments that it was promised. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t computeDesc,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t layout,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count)
{
    *count = std::min(wanted, (int)std::size(algorithm_ms));
    if (setting("STAND_IN_NO_BIAS", 0) && OF_PRODUCT(const void *, BIAS_POINTER))
        *count = 0;
    for (int number = 0; number < *count; number++) {
        uint64_t *next = results[number].algo.data;
        for (auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
            *next++ = attribute<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference, name);
        results[number].algo.data[ALGORITHM_NUMBER] = number;
        results[number].algo.data[ALGORITHM_COLUMNS] = OF_LAYOUT(uint64_t, COLS);
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t Bdesc,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                       const cublasLtMatmulAlgo_t *algo,
                                       cublasLtMatmulHeuristicResult_t *result)
{
    *result = {};
    return takes(algo, Bdesc) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t computeDesc, const void *alpha,
                              const void *A, cublasLtMatrixLayout_t Adesc, const void *B,
                              cublasLtMatrixLayout_t Bdesc, const void *beta, const void *C,
                              cublasLtMatrixLayout_t Cdesc, void *D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t *algo, void *, size_t, cudaStream_t stream)
{
    enter_device(stream);
    REQUIRE(takes(algo, Bdesc));
    device_clock_ms += algorithm_ms[algo->data[ALGORITHM_NUMBER]];
    Matrix a(A, Adesc, algo->data[0]), b(B, Bdesc, algo->data[1]);
    Matrix c(C, Cdesc, algo->data[2]), d(D, Ddesc, algo->data[3]);
    bool turn_a = OF_PRODUCT(int32_t, TRANSA) == CUBLAS_OP_T;
    bool turn_b = OF_PRODUCT(int32_t, TRANSB) == CUBLAS_OP_T;
    if (a.is_fp8()) {
        REQUIRE(setting("STAND_IN_CAPABILITY", 90) >= 89 && turn_a && !turn_b);
        REQUIRE(b.is_fp8() && (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3));
        REQUIRE(a.suits_fp8() && b.suits_fp8() && d.suits_fp8());
    } else {
        REQUIRE(a.type == b.type && (d.type == a.type || d.type == CUDA_R_32F));
        REQUIRE(!OF_PRODUCT(int8_t, FAST_ACCUM));
    }
    int64_t inner = turn_a ? a.rows : a.columns;
    REQUIRE(d.rows == (turn_a ? a.columns : a.rows) && d.columns == (turn_b ? b.rows : b.columns));
    REQUIRE(inner == (turn_b ? b.columns : b.rows));
    std::vector<float> sums(d.rows * d.columns); /* oneDNN is row-major */
    REQUIRE(dnnl_sgemm(turn_b ? 'T' : 'N', turn_a ? 'T' : 'N', d.columns, d.rows, inner, 1,
                       b.widened().data(), b.rows, a.widened().data(), a.rows, 0, sums.data(),
                       d.rows) == dnnl_success);
    long fault = setting("STAND_IN_FAULTY", 0) + a.is_fp8() * setting("STAND_IN_FAULTY_FP8", 0);
    double factor = *(const float *)alpha * (1 + 1e-3 * (double)fault) *
                    scale_at(OF_PRODUCT(const float *, A_SCALE_POINTER), a) *
                    scale_at(OF_PRODUCT(const float *, B_SCALE_POINTER), b);
    float kept = *(const float *)beta;
    bool biased = OF_PRODUCT(uint32_t, EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
    const void *bias = OF_PRODUCT(const void *, BIAS_POINTER);
    for (int64_t j = 0; j < d.columns; j++) {
        for (int64_t i = 0; i < d.rows; i++) {
            double sum = factor * sums[j * d.rows + i];
            sum += kept != 0 ? kept * c.at(i, j) : 0;
            sum += biased ? element_get(bias, d.element(), i) : 0;
            element_set(D, d.element(), j * d.leading + i, (float)sum);
        }
    }
    return CUBLAS_STATUS_SUCCESS;
}
