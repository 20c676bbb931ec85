#include "launcher/core/watch.h"

static void begin_attempt(struct watch *watch, const struct round *round)
{
    struct scene *scene = &watch->scene;
    *scene = (struct scene){.nodes = xcalloc((size_t)round->count, sizeof *scene->nodes),
                            .node_count = round->count,
                            .say = watch->say,
                            .context = watch->context};
    for (int place = 0; place < round->count; place++)
        scene->nodes[place] = (struct scene_node){.host = round->infos[place]->name,
                                                  .number = round->members[place].node,
                                                  .first_rank = round->members[place].first_rank,
                                                  .slots = round->infos[place]->slots};
    scene_seat_ranks(scene);
    watch->stragglers = stragglers_create(scene, &watch->said_model);
    const struct policy *policy = round->roster->policy;
    watch->gpu_faults = gpu_faults_create(scene, policy->has_one_launcher && policy->roster > 1);
}

void watch_take(struct watch *watch, const struct round *round, int64_t now_ms, int node,
                const struct control *message)
{
    int place = round->roster->nodes[node]->place;
    if (place < 0 || round->phase != ROUND_RUNNING || message->round != round->number)
        return;
    if (!watch->scene.nodes)
        begin_attempt(watch, round);
    scene_take(&watch->scene, now_ms, place, &message->vitals);
}

void watch_judge(struct watch *watch, struct round *round, int64_t now_ms)
{
    if (!watch->scene.nodes || round->phase != ROUND_RUNNING || verdict_cause(&round->verdict) ||
        now_ms - watch->judged_ms < VITALS_MS / 2)
        return;
    watch->judged_ms = now_ms;
    for (int place = 0; place < round->count; place++)
        watch->scene.nodes[place].is_done = round->members[place].is_done;
    gpu_faults_judge(watch->gpu_faults);
    stragglers_judge(watch->stragglers, now_ms);
    hangs_judge(&watch->hangs, &watch->scene, round->roster->policy, now_ms, &round->verdict);
}

void watch_end_attempt(struct watch *watch)
{
    hangs_free(&watch->hangs);
    stragglers_destroy(watch->stragglers);
    gpu_faults_destroy(watch->gpu_faults);
    watch->stragglers = NULL;
    watch->gpu_faults = NULL;
    scene_free(&watch->scene);
}
