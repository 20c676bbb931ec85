#include "rendezvous/vitals.h"

#include <limits.h>

#include "rendezvous/control.h"

static void code_rank(struct codec *codec, struct rank_vitals *rank, int gpu_count)
{
    int64_t *amounts[] = {&rank->state_ms,     &rank->quiet_ms, &rank->collectives, &rank->samples,
                          &rank->busy_samples, &rank->beats,    &rank->step,        &rank->step_us,
                          &rank->busy_us,      &rank->work};
    CODEC_ENUM(codec, rank->state, RANK_STATE_COUNT);
    for (size_t i = 0; i < COUNT_OF(amounts); i++)
        codec_amount(codec, amounts[i]);
    codec_bool(codec, &rank->tells_waits);
    codec_bool(codec, &rank->is_waiting);
    codec_int(codec, &rank->gpu, VITALS_UNKNOWN, gpu_count - 1);
    codec_int(codec, &rank->stray_gpu, VITALS_UNKNOWN, gpu_count - 1);
    codec_int(codec, &rank->stray_mib, 0, INT_MAX);
    codec_text(codec, &rank->place);
    codec_text(codec, &rank->process);
}

static void code_gpu(struct codec *codec, struct gpu_vitals *gpu)
{
    struct gpu_reading *reading = &gpu->reading;
    int *numbers[] = {&gpu->index,         &reading->celsius,  &reading->percent,
                      &reading->clock_mhz, &reading->throttle, &reading->ecc_errors,
                      &reading->used_mib};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        codec_int(codec, numbers[i], VITALS_UNKNOWN, INT_MAX);
    uint8_t faults = reading->is_lost | reading->needs_reset << 1;
    codec_fixed(codec, &faults, sizeof faults);
    reading->is_lost = faults & 1;
    reading->needs_reset = faults & 2;
    codec_text(codec, &gpu->model);
}

void vitals_code(struct codec *codec, struct vitals *vitals)
{
    codec_amount(codec, &vitals->gpu_readings);
    vitals->gpus =
        codec_array(codec, vitals->gpus, &vitals->gpu_count, sizeof *vitals->gpus, SLOT_LIMIT);
    for (int i = 0; i < vitals->gpu_count; i++)
        code_gpu(codec, &vitals->gpus[i]);
    vitals->ranks =
        codec_array(codec, vitals->ranks, &vitals->rank_count, sizeof *vitals->ranks, SLOT_LIMIT);
    for (int i = 0; i < vitals->rank_count; i++)
        code_rank(codec, &vitals->ranks[i], vitals->gpu_count);
}

void vitals_code_warning(struct codec *codec, struct warning *warning)
{
    CODEC_ENUM(codec, warning->kind, WARNING_KIND_COUNT);
    codec_bool(codec, &warning->is_over);
    warning->ranks =
        codec_array(codec, warning->ranks, &warning->rank_count, sizeof *warning->ranks, INT_MAX);
    for (int i = 0; i < warning->rank_count; i++)
        codec_int(codec, &warning->ranks[i], 0, INT_MAX);
}

struct vitals vitals_copy(const struct vitals *vitals, struct arena *arena)
{
    struct buffer bytes = {0};
    struct vitals source = *vitals, copy = {0};
    struct codec codec = codec_writer(&bytes);
    vitals_code(&codec, &source);
    codec = codec_reader(bytes.data, bytes.length, arena);
    vitals_code(&codec, &copy);
    buffer_free(&bytes);
    return copy;
}

const struct gpu_vitals *vitals_gpu_of(const struct vitals *vitals, int local_rank)
{
    bool has_one = local_rank < vitals->rank_count && vitals->ranks[local_rank].gpu >= 0;
    return has_one ? &vitals->gpus[vitals->ranks[local_rank].gpu] : NULL;
}
