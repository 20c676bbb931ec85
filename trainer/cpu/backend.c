/* The CPU backend's table, its device, and the optimizer's ops. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "trainer/cpu/attention.h"
#include "trainer/cpu/dit_rows.h"
#include "trainer/cpu/gloo_comm.h"
#include "trainer/cpu/linear.h"
#include "trainer/cpu/loss.h"
#include "trainer/cpu/product.h"
#include "trainer/cpu/rows.h"
#include "trainer/cpu/tiles.h"
#include "trainer/ops/host_limits.h"
#include "trainer/ops/host_memory.h"

static void close_device(struct device *device)
{
    matmuls_destroy(cpu_of(device)->matmuls);
    host_release(device, cpu_of(device)->workspace);
    free(device);
}

static struct device *open_device(const struct device_request *request, struct error *error)
{
    if (request->precision == PRECISION_FP8) {
        error_write(error, "--dtype fp8 needs a GPU; on the CPU use bf16 or f32");
        return NULL;
    }
    struct cpu *cpu = xcalloc(1, sizeof *cpu);
    bool bf16 = request->precision == PRECISION_BF16 && matmul_bf16_support() != BF16_NONE;
    /* For a few threads, more rows gain little, and take that much more for activations. */
    int rows = smaller(larger(128 * request->threads, 320), 4096);
    cpu->device = (struct device){.ops = &ddlora_backend,
                                  .type = bf16 ? ELEMENT_BF16 : ELEMENT_F32,
                                  .free_bytes = host_free_bytes("") / request->local_ranks,
                                  .best_rows = rows,
                                  .best_logit_rows = larger(rows, 1024),
                                  .shares_keys = true};
    snprintf(cpu->device.name, sizeof cpu->device.name, "CPU (%d thread%s%s)", request->threads,
             request->threads == 1 ? "" : "s",
             request->precision == PRECISION_BF16 && !bf16 ? ", no bf16 instructions" : "");
    cpu->threads = request->threads;
    cpu->local_ranks = request->local_ranks;
    cpu->uses_dot = bf16 && matmul_bf16_support() == BF16_VECTORS;
    omp_set_dynamic(0);
    omp_set_num_threads(cpu->threads);
    cpu->matmuls = matmuls_create(cpu->threads, error);
    if (cpu->matmuls)
        return &cpu->device;
    close_device(&cpu->device);
    return NULL;
}

static int download(struct device *device, void *host, const void *memory, size_t bytes,
                    struct error *error)
{
    memcpy(host, memory, bytes);
    return matmuls_check(cpu_of(device)->matmuls, error);
}

static size_t more(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* Returns its size. */
static size_t lay_out_workspace(struct cpu *cpu, const struct workload *workload)
{
    struct block block = {.next = (uintptr_t)cpu->workspace};
    block_array(&block,
                more(cpu_linear_workspace(cpu, workload), cpu_loss_workspace(cpu, workload)), 1);
    size_t most_adapted = 2 * (size_t)workload->low_rank * workload->widest;
    if (cpu->device.type == ELEMENT_BF16)
        cpu->adapter = block_array(&block, most_adapted, sizeof *cpu->adapter);
    if (cpu->uses_dot)
        tiles_lay_out(&cpu->tiles, &block, cpu->threads, workload);
    return more(block.next - (uintptr_t)cpu->workspace, cpu_attention_workspace(cpu, workload));
}

static size_t workspace_bytes(struct device *device, const struct workload *workload)
{
    struct cpu trial = *cpu_of(device);
    return lay_out_workspace(&trial, workload) +
           product_hidden_bytes(&trial, workload->rows, workload->widest);
}

static int reserve(struct device *device, const struct workload *workload, struct error *error)
{
    struct cpu *cpu = cpu_of(device);
    host_release(device, cpu->workspace);
    cpu->longest = workload->longest;
    cpu->workspace = host_allocate(device, lay_out_workspace(cpu, workload), error);
    lay_out_workspace(cpu, workload);
    return cpu->workspace ? 0 : -1;
}

/* oneDNN maps 256 KiB for each kernel that it compiles, until its cache is full. The most that has
 * been seen is 770 MiB. Beside dot.h it gets single rows only, which are all of one shape. */
static size_t code_bytes(struct device *device, double shapes)
{
    enum { LEAST_MIB = 128, MIB_PER_SHAPE = 64, MOST_MIB = 1024 };
    double compiled = cpu_of(device)->uses_dot ? 1 : shapes;
    return (size_t)fmin(LEAST_MIB + MIB_PER_SHAPE * compiled, MOST_MIB) << 20;
}

/* The optimizer has one version for all processors and thread counts, since ranks on unlike
 * machines must compute the same bits. */
static void sum_squares(struct device *device, const float *values, size_t count, double *sum)
{
    (void)device;
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < count; i++)
        total += (double)values[i] * values[i];
    *sum = total;
}

static void adamw(struct device *device, struct adamw_step step, size_t count,
                  const float *gradients, float *values, float *means, float *squares)
{
    (void)device;
#pragma omp parallel for simd firstprivate(step)
    for (size_t i = 0; i < count; i++)
        adamw_update(step, gradients[i], &values[i], &means[i], &squares[i]);
}

const struct backend ddlora_backend = {
    .version = BACKEND_VERSION,
    .name = "cpu",
    .comm = &gloo_comm,
    .open = open_device,
    .close = close_device,
    .allocate = host_allocate,
    .release = host_release,
    .zero = host_zero,
    .upload = host_upload,
    .download = download,
    .workspace_bytes = workspace_bytes,
    .reserve = reserve,
    .code_bytes = code_bytes,
    .linear_needs = cpu_linear_needs,
    .linear_create = cpu_linear_create,
    .linear_destroy = cpu_linear_destroy,
    .linear_refresh = cpu_linear_refresh,
    .linear_forward = cpu_linear_forward,
    .linear_backward = cpu_linear_backward,
    .linear_backward_a = cpu_linear_backward_a,
    .embed = cpu_embed,
    .gather = cpu_gather,
    .norm_forward = cpu_norm_forward,
    .norm_backward = cpu_norm_backward,
    .rope = cpu_rope,
    .attention_forward = cpu_attention_forward,
    .attention_backward = cpu_attention_backward,
    .swiglu_forward = cpu_swiglu_forward,
    .swiglu_backward = cpu_swiglu_backward,
    .layer_norm_forward = cpu_layer_norm_forward,
    .layer_norm_backward = cpu_layer_norm_backward,
    .qk_norm_forward = cpu_qk_norm_forward,
    .qk_norm_backward = cpu_qk_norm_backward,
    .activate = cpu_activate,
    .gelu_backward = cpu_gelu_backward,
    .add = cpu_add,
    .squared_error = cpu_squared_error,
    .sum_squares = sum_squares,
    .adamw = adamw,
    .head_loss = cpu_head_loss,
};
