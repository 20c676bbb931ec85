#include "launcher/core/streams.h"

#include <string.h>

#include "base/number.h"
#include "launcher/core/template.h"

int streams_named(const char *setting, int local_rank, struct error *error)
{
    struct strv items = {0};
    strv_split(&items, setting ? setting : "", ",");
    int named = 0;
    for (size_t i = 0; i < items.count && named >= 0; i++) {
        char *colon = strchr(items.items[i], ':');
        int64_t rank = local_rank, streams;
        if (colon)
            *colon = '\0';
        if ((colon ? number_parse_int(items.items[i], 0, SLOT_LIMIT, &rank, error) < 0
                   : items.count > 1) ||
            number_parse_int(colon ? colon + 1 : items.items[i], 0, 3, &streams, error) < 0)
            named = error_set(error, "'%s' is neither 0, 1, 2 or 3 nor like 0:1,1:2", setting);
        else if (rank == local_rank)
            named = (int)streams;
    }
    strv_free(&items);
    return named;
}

int streams_rank_is_listed(const char *list, int local_rank, struct error *error)
{
    struct strv items = {0};
    strv_split(&items, list ? list : "", ", ");
    int listed = items.count == 0;
    for (size_t i = 0; i < items.count && listed >= 0; i++) {
        int64_t rank;
        if (number_parse_int(items.items[i], 0, SLOT_LIMIT, &rank, error) < 0)
            listed = -1;
        else if (rank == local_rank)
            listed = 1;
    }
    strv_free(&items);
    return listed;
}

bool streams_is_teed(const struct job *job, int local_rank, int stream)
{
    struct error unused;
    return streams_named(job->tee, local_rank, &unused) & stream;
}

bool streams_is_shown(const struct job *job, int local_rank, int stream)
{
    struct error unused;
    return streams_rank_is_listed(job->shown_ranks, local_rank, &unused) &&
           (streams_is_teed(job, local_rank, stream) ||
            !(streams_named(job->redirects, local_rank, &unused) & stream));
}

char *streams_tee_prefix(const struct job *job, const char *host, int rank, int local_rank)
{
    struct arena arena = {0};
    const struct template_value values[] = {{"role_name", job->role},
                                            {"hostname", host},
                                            {"rank", arena_printf(&arena, "%d", rank)},
                                            {"local_rank", arena_printf(&arena, "%d", local_rank)}};
    bool is_given = job->tee_prefix && *job->tee_prefix;
    char *prefix = template_expand(
        is_given ? job->tee_prefix : "[${role_name}${local_rank}]:", values, COUNT_OF(values));
    arena_free(&arena);
    return prefix;
}
