#include "trainer/models/plan.h"

#include "trainer/job/devices.h"
#include "trainer/ops/counts.h"
#include "trainer/ops/host_memory.h"
#include "trainer/ops/ulimits.h"

enum { MIN_LOGIT_ROWS = 64 };

/* The addresses that loading takes for the weights, less the memory that is planned for them. */
static int64_t weights_surplus(const struct adapter *adapter)
{
    int64_t bytes = 0;
    for (const struct adapter_linear *linear = adapter->first; linear; linear = linear->next) {
        const struct linear_spec *spec = &linear->spec;
        size_t row_bytes = spec->inputs * element_bytes(adapter->device->type);
        for (int p = 0; p < spec->part_count; p++)
            if (!host_uses_in_place(adapter->device, spec, p))
                bytes += (int64_t)host_span_bytes(spec->parts[p].outputs * row_bytes);
        bytes -= (int64_t)linear->needs.bytes;
    }
    return bytes;
}

struct plan_ulimit plan_find_ulimit(const struct adapter *adapter, int threads, double shapes)
{
    struct device *device = adapter->device;
    struct ulimit limit = ulimit_tightest();
    if (!limit.name || !device_is_cpu(device))
        return (struct plan_ulimit){0};
    size_t bytes = limit.used_bytes + ulimit_thread_bytes(threads) +
                   (device->ops->code_bytes ? device->ops->code_bytes(device, shapes) : 0);
    return (struct plan_ulimit){limit.name, limit.bytes, (int64_t)bytes + weights_surplus(adapter)};
}

static int least(int64_t a, int64_t b)
{
    return (int)(a < b ? a : b);
}

static bool fits(const struct device *device, const struct plan_request *request, struct plan *plan)
{
    plan->samples = least(request->samples, plan->rows);
    plan->logit_rows = least(plan->logit_rows, plan->rows);
    plan->bytes = request->fixed_bytes + request->working_bytes(request->model, plan);
    const struct plan_ulimit *ulimit = &request->ulimit;
    return plan->bytes <= device->free_bytes &&
           (!ulimit->name || plan->bytes + ulimit->unplanned_bytes <= ulimit->bytes);
}

/* Gives up what costs the least speed: first the size of the micro-batch, down to a quarter of the
 * best, then kept activations, a layer at a time, and then whatever is left. */
static bool shrink(const struct device *device, const struct plan_request *request,
                   struct plan *plan)
{
    bool packed = plan->rows > plan->longest;
    bool can_recompute = plan->recomputed < request->layers - 1;
    if (packed && (plan->rows > device->best_rows / 4 || !can_recompute)) {
        plan->rows = larger(plan->rows * 7 / 8, plan->longest);
    } else if (can_recompute) {
        plan->recomputed++;
    } else if (request->whole_samples && plan->reattended < plan->recomputed) {
        plan->reattended++;
    } else if (plan->logit_rows > MIN_LOGIT_ROWS) {
        plan->logit_rows /= 2;
    } else {
        return false;
    }
    return true;
}

static const char *advice(const struct device *device, const struct plan_request *request)
{
    if (request->fixed_bytes >= device->free_bytes)
        return "Use a smaller model or a larger device";
    return request->whole_samples ? "Smaller clips (ddprepare --max-pixels or --frames) need less"
                                  : "Shorter samples (--seq-len) need less";
}

static int refuse(const struct device *device, const struct plan_request *request,
                  const struct plan *plan, struct error *error)
{
    const struct plan_ulimit *ulimit = &request->ulimit;
    if (plan->bytes <= device->free_bytes)
        return error_set(error,
                         "not enough memory on %s: %s allows %zu MiB, and with a sample of %d "
                         "tokens this rank needs at least %zu MiB of addresses. Raise that limit",
                         device->name, ulimit->name, ulimit->bytes >> 20, plan->longest,
                         ((plan->bytes + ulimit->unplanned_bytes) >> 20) + 1);
    return error_set(error,
                     "not enough memory on %s: the model and its adapter need %zu MiB, and a "
                     "sample of %d tokens at least %zu MiB more, but this rank has %zu MiB. %s",
                     device->name, request->fixed_bytes >> 20, plan->longest,
                     (plan->bytes - request->fixed_bytes) >> 20, device->free_bytes >> 20,
                     advice(device, request));
}

int plan_make(const struct device *device, const struct plan_request *request, struct plan *plan,
              struct error *error)
{
    int best_rows = least(device->best_rows, (int64_t)request->samples * request->longest);
    *plan = (struct plan){
        .longest = request->longest,
        .rows = request->whole_samples ? request->longest : larger(best_rows, request->longest),
        .logit_rows = device->best_logit_rows,
    };
    while (!fits(device, request, plan)) {
        if (!shrink(device, request, plan))
            return refuse(device, request, plan, error);
    }
    return 0;
}
