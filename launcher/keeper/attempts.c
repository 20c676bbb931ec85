#include <string.h>

#include "launcher/keeper/state.h"

void attempts_ask_for_input(struct keeper *keeper)
{
    if (keeper->rank0 && keeper->input_has_ended)
        site_send(keeper->rank0, &(struct channel_message){.type = CHANNEL_INPUT});
    else if (keeper->rank0)
        viewers_want_input(keeper->viewers);
}

void attempts_input(struct keeper *keeper, struct blob bytes)
{
    keeper->input_has_ended |= !bytes.length;
    if (keeper->rank0)
        site_send(keeper->rank0, &(struct channel_message){.type = CHANNEL_INPUT, .bytes = bytes});
}

static void follow_rank0(struct keeper *keeper, struct site *site)
{
    if (keeper->launch->adopted_from)
        return;
    const char *program = keeper->launch->job.command.items[0];
    /* ddtrain keeps a whole checkpoint on every node. */
    if (keeper->rank0 && keeper->rank0 != site && strcmp(basename(program), "ddtrain") != 0)
        notices_say(keeper->notices,
                    "WARNING: rank 0 has moved from %s to %s. Checkpoints that it wrote to the old "
                    "host's own disk are not here, and the program may start again from nothing.",
                    keeper->rank0->host->name, site->host->name);
    bool has_moved = keeper->rank0 != site;
    keeper->rank0 = site;
    keeper->succession.first_node = site->index;
    if (has_moved || keeper->input_has_ended)
        attempts_ask_for_input(keeper);
}

static void detach(struct keeper *keeper)
{
    const char *name = keeper->launch->name;
    notices_say(
        keeper->notices,
        "job %s is running; follow it with `ddlaunch attach %s`, end it with `ddlaunch stop %s`",
        name, name, name);
    if (keeper->launch->slurm.id)
        notices_say(keeper->notices,
                    "WARNING: it dies with Slurm job %s, which ends when its script or shell does",
                    keeper->launch->slurm.id);
    viewers_release_owner(keeper->viewers);
    keeper->has_detached = true;
    attempts_input(keeper, (struct blob){0});
}

void attempts_started(struct keeper *keeper, struct site *site,
                      const struct channel_message *message)
{
    const struct placement *placement = &message->placement;
    site->world_size = placement->world_size;
    site->attempt = placement->attempt;
    site->first_rank = placement->first_rank;
    record_event(keeper->record, "ranks",
                 json_pack("{si ss si si si}", "attempt", placement->attempt, "host",
                           site->host->name, "first_rank", placement->first_rank, "count",
                           message->number, "world_size", placement->world_size));
    if (placement->attempt + 1 < keeper->succession.attempts)
        return; /* old news from a host that was out of reach */
    if (placement->attempt + 1 > keeper->succession.attempts) {
        keeper->ranks_started = 0;
        keeper->lost_ms += placement->lost_ms;
    }
    keeper->succession.attempts = placement->attempt + 1;
    keeper->succession.restarts_used = placement->restarts_used;
    keeper->ranks_started += message->number;
    if (placement->first_rank == 0)
        follow_rank0(keeper, site);
    if (keeper->launch->detaches && !keeper->has_detached &&
        (keeper->ranks_started == placement->world_size || !keeper->policy.has_one_launcher))
        detach(keeper);
}
