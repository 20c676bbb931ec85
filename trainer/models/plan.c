#include "trainer/models/plan.h"

enum { MIN_LOGIT_ROWS = 64 };

static int least(int64_t a, int64_t b)
{
    return (int)(a < b ? a : b);
}

static bool fits(const struct device *device, const struct plan_request *request, struct plan *plan)
{
    plan->rows = plan->pack_rows > plan->longest ? plan->pack_rows : plan->longest;
    plan->samples = least(request->samples, plan->rows);
    plan->logit_rows = least(plan->logit_rows, plan->rows);
    plan->bytes = request->fixed_bytes + request->working_bytes(request->model, plan);
    return plan->bytes <= device->free_bytes;
}

/* Gives up what costs the least speed: first the size of the micro-batch, down to a quarter of the
 * best, then kept activations, a layer at a time, and then whatever is left. */
static bool shrink(const struct device *device, const struct plan_request *request,
                   struct plan *plan)
{
    bool packed = plan->pack_rows > plan->longest;
    bool can_recompute = plan->recomputed < request->layers - 1;
    if (packed && (plan->pack_rows > device->best_rows / 4 || !can_recompute)) {
        int fewer = plan->pack_rows * 7 / 8;
        plan->pack_rows = fewer > plan->longest ? fewer : plan->longest;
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

int plan_make(const struct device *device, const struct plan_request *request, struct plan *plan,
              struct error *error)
{
    *plan = (struct plan){
        .longest = request->longest,
        .pack_rows = request->whole_samples
                         ? request->longest
                         : least(device->best_rows, (int64_t)request->samples * request->longest),
        .logit_rows = device->best_logit_rows,
    };
    while (!fits(device, request, plan)) {
        if (!shrink(device, request, plan))
            return error_set(error,
                             "not enough memory on %s: the model and its adapter need %zu MiB, "
                             "and a sample of %d tokens at least %zu MiB more, but this rank has "
                             "%zu MiB. %s",
                             device->name, request->fixed_bytes >> 20, plan->longest,
                             (plan->bytes - request->fixed_bytes) >> 20, device->free_bytes >> 20,
                             advice(device, request));
    }
    return 0;
}
