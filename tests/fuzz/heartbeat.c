/* An input is what a rank wrote to its heartbeat pipe. Whatever it is, the link must carry the
 * result, or the rank could cut its node off. */
#include <string.h>

#include "launcher/core/pulse.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct pulse pulse = {.vitals = {.gpu = VITALS_UNKNOWN, .stray_gpu = VITALS_UNKNOWN}};
    for (size_t i = 0; i < size; i++)
        pulse_feed(&pulse, 1000 * (int64_t)i, (const char *)data + i, 1);
    pulse.vitals.place = pulse.place;
    struct buffer bytes = {0};
    struct arena arena = {0};
    struct vitals vitals = {.ranks = &pulse.vitals, .rank_count = 1};
    struct codec codec = codec_writer(&bytes);
    vitals_code(&codec, &vitals);
    codec = codec_reader(bytes.data, bytes.length, &arena);
    vitals_code(&codec, &vitals);
    REQUIRE(codec_read_all(&codec) && strcmp(vitals.ranks[0].place, pulse.place) == 0);
    arena_free(&arena);
    buffer_free(&bytes);
    return 0;
}
