#include "trainer/check/selfcheck.h"

#include "trainer/check/checks.h"
#include "trainer/job/devices.h"
#include "trainer/ops/reference.h"

/* Single ops come first, so that a faulty one is named before what it is part of. */
static const struct check *const check_lists[] = {op_checks, linear_checks, model_checks};

static struct deviation tolerance_of(const struct check *check, const struct device *device,
                                     enum precision precision)
{
    /* Rounding to FP8 alone gives about {0.06, 0.004} in a product, and {0.21, 0.05} in a model. */
    static const struct deviation tolerances[][4] = {
        [PRECISION_F32] = {{1e-5, 1e-5}, {2e-5, 2e-5}, {2e-5, 2e-5}, {1e-4, 1e-4}},
        [PRECISION_BF16] = {{1e-5, 1e-5}, {1e-2, 1e-2}, {1e-2, 1e-2}, {5e-2, 5e-2}},
        [PRECISION_FP8] = {{1e-5, 1e-5}, {1e-2, 1e-2}, {8e-2, 2e-2}, {0.35, 0.1}},
    };
    return tolerances[device->type == ELEMENT_F32 ? PRECISION_F32 : precision][check->exactness];
}

static int run_check(const struct check *check, struct device *device, enum precision precision,
                     struct deviation *worst, struct error *error)
{
    struct device *reference = reference_backend.open(NULL, error);
    struct rig expected, actual;
    rig_start(&expected, reference);
    rig_start(&actual, device);
    check->run(&expected, check->shape);
    check->run(&actual, check->shape);
    int result =
        rig_compare(&expected, &actual, tolerance_of(check, device, precision), worst, error);
    rig_free(&expected);
    rig_free(&actual);
    device_close(reference);
    return result;
}

int selfcheck_briefly(struct device *device, enum precision precision, struct error *error)
{
    struct deviation worst = {0};
    for (size_t list = 0; list < COUNT_OF(check_lists); list++)
        for (const struct check *check = check_lists[list]; check->name; check++)
            if (check->brief && check_applies(check, device) &&
                run_check(check, device, precision, &worst, error) < 0)
                return error_prefix(error, "%s fails the check '%s' (see ddtrain selfcheck)",
                                    device->name, check->name);
    return 0;
}

/* Returns 1 for a failure. */
static int tell(const struct ddlora *job, const char *name, int result, double worst,
                const struct error *why)
{
    if (result < 0)
        job_note(job, "  FAILED  %s: %s", name, why->text);
    else
        job_note(job, "  ok      %-42s %.1e", name, worst);
    return result < 0;
}

/* Returns the number of failures, or -1. A device's failure sticks, so the next check gets a new
 * one. */
static int check_precision(struct ddlora *job, enum precision precision)
{
    struct device *device = device_open(job, precision, &job->error);
    if (!device)
        return -1;
    job_note(job, "%s, %s, relative errors:", device->name,
             device_precision_name(device, precision));
    int failures = 0;
    for (size_t list = 0; list < COUNT_OF(check_lists); list++) {
        for (const struct check *check = check_lists[list]; check->name; check++) {
            if (!check_applies(check, device))
                continue;
            struct error why;
            struct deviation worst = {0};
            int result = run_check(check, device, precision, &worst, &why);
            if (!tell(job, check->name, result, worst.error, &why))
                continue;
            failures++;
            device_close(device);
            if (!(device = device_open(job, precision, &job->error)))
                return error_prefix(&job->error, "the other checks cannot run");
        }
    }
    device_close(device);
    return failures;
}

static int check_reference(const struct ddlora *job)
{
    struct error why;
    double worst = 0;
    struct device *reference = reference_backend.open(NULL, &why);
    int result = check_gradient(reference, &worst, &why);
    device_close(reference);
    job_note(job, "The reference code, against finite differences:");
    return tell(job, "tiny Llama, gradients", result, worst, &why);
}

int selfcheck(struct ddlora *job)
{
    enum precision asked = job->options.precision;
    int in_asked = check_precision(job, asked);
    int in_f32 = in_asked < 0 || asked == PRECISION_F32 ? 0 : check_precision(job, PRECISION_F32);
    if (in_asked < 0 || in_f32 < 0)
        return -1;
    int failures = in_asked + in_f32 + check_reference(job);
    if (failures)
        return error_set(&job->error, "%d of the checks failed: do not train on this device",
                         failures);
    job_note(job, "all checks passed");
    return 0;
}
