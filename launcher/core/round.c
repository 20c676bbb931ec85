#include "launcher/core/round.h"

#include <stdlib.h>

#include "launcher/core/network.h"

struct round *round_create(struct roster *roster, int last_number, round_send_cb *send,
                           void *context)
{
    int *numbers = xcalloc((size_t)roster->count, sizeof *numbers);
    struct round *round = xcalloc(1, sizeof *round);
    *round = (struct round){.roster = roster,
                            .send = send,
                            .context = context,
                            .number = last_number,
                            .count = roster_pick(roster, numbers)};
    round->members = xcalloc((size_t)round->count, sizeof *round->members);
    round->infos = xcalloc((size_t)round->count, sizeof *round->infos);
    for (int place = 0; place < round->count; place++) {
        struct node *node = roster->nodes[numbers[place]];
        node->place = place;
        round->infos[place] = &node->info;
        round->members[place] =
            (struct member){.node = numbers[place], .first_rank = round->placement.world_size};
        round->placement.world_size += node->info.slots;
    }
    round->network = network_create(round->infos, round->count);
    round->mixture = compare_hardware(round->infos, round->count);
    free(numbers);
    return round;
}

void round_destroy(struct round *round)
{
    if (!round)
        return;
    for (int place = 0; place < round->count; place++)
        round->roster->nodes[round->members[place].node]->place = -1;
    network_destroy(round->network);
    verdict_clear(&round->verdict);
    free(round->members);
    free(round->infos);
    free(round);
}

/* Any of a member's addresses may be the source of its connections, or else its NAT's. */
static void list_store_clients(const struct round *round, struct buffer *addresses)
{
    for (int place = 0; place < round->count; place++) {
        const struct node *node = round->roster->nodes[round->members[place].node];
        buffer_add(addresses, &node->peer, sizeof node->peer);
        for (int i = 0; i < node->info.interface_count; i++)
            buffer_add(addresses, &node->info.interfaces[i].address, sizeof(struct address));
    }
}

static void send_probe(struct round *round, int place)
{
    struct control message = {.type = CONTROL_PROBE, .round = round->number};
    struct buffer addresses = {0};
    if (place == 0)
        list_store_clients(round, &addresses);
    message.addresses = (void *)addresses.data;
    message.address_count = (int)(addresses.length / sizeof(struct address));
    message.targets = network_targets(round->network, place, &message.target_count);
    round->send(round->context, round->members[place].node, &message);
    free(message.targets);
    buffer_free(&addresses);
}

static void send_start(struct round *round, int place)
{
    struct control message = {
        .type = CONTROL_START, .round = round->number, .placement = round->placement};
    message.placement.node_rank = place;
    message.placement.first_rank = round->members[place].first_rank;
    message.placement.interface = network_interface(round->network, place);
    message.placement.disable_nvls =
        round->mixture.has_nvswitch && round->infos[place]->has_nvswitch;
    round->send(round->context, round->members[place].node, &message);
}

static void instruct(struct round *round, int place)
{
    if (round->members[place].is_done)
        return;
    if (round->phase == ROUND_PROBING)
        send_probe(round, place);
    else if (round->phase == ROUND_RUNNING)
        send_start(round, place);
    else
        round->send(round->context, round->members[place].node,
                    &(struct control){
                        .type = CONTROL_STOP, .round = round->number, .code = round->stop_signal});
}

static void begin_phase(struct round *round, enum round_phase phase)
{
    round->phase = phase;
    round->number++;
    round->waiting = round->count;
    for (int place = 0; place < round->count; place++) {
        round->members[place].is_done = false;
        instruct(round, place);
    }
}

int round_probe(struct round *round, struct error *error)
{
    if (network_choose(round->network, error) < 0)
        return -1;
    begin_phase(round, ROUND_PROBING);
    return 0;
}

int round_judge_probes(struct round *round, struct error *error)
{
    if (round->probes_all_addresses)
        return network_choose(round->network, error) < 0 ? -1 : 1;
    if (!network_has_failures(round->network))
        return 1;
    round->probes_all_addresses = true;
    network_widen(round->network);
    begin_phase(round, ROUND_PROBING);
    return 0;
}

void round_start(struct round *round, int attempt, int restarts_used)
{
    const struct node_info *first = round->infos[0];
    round->placement.attempt = attempt;
    round->placement.restarts_used = restarts_used;
    round->placement.node_count = round->count;
    round->placement.master_address =
        first->interfaces[network_interface(round->network, 0)].address;
    round->placement.master_port = first->store_port;
    round->placement.disable_rdma = round->mixture.has_rdma;
    begin_phase(round, ROUND_RUNNING);
}

void round_stop(struct round *round, int signal)
{
    round->phase = ROUND_STOPPING;
    round->stop_signal = signal;
    for (int place = 0; place < round->count; place++)
        instruct(round, place);
}

void round_give_up_on(struct round *round, int node)
{
    int place = round->roster->nodes[node]->place;
    if (place >= 0 && !round->members[place].is_done) {
        round->members[place].is_done = true;
        round->waiting--;
    }
}

void round_receive(struct round *round, int64_t now_ms, int node, const struct control *message)
{
    int place = round->roster->nodes[node]->place;
    if (place < 0 || message->round != round->number || round->members[place].is_done)
        return;
    if (round->phase == ROUND_PROBING && message->type == CONTROL_PROBED) {
        for (int i = 0; i < message->target_count; i++)
            network_record_failure(round->network, place, &message->targets[i]);
        round_give_up_on(round, node);
    } else if (round->phase != ROUND_PROBING && message->type == CONTROL_RANK_EXIT) {
        verdict_add_exit(&round->verdict, now_ms, node, round->infos[place]->name,
                         round->members[place].first_rank + message->exit.local_rank,
                         &message->exit);
    } else if (round->phase != ROUND_PROBING && message->type == CONTROL_IDLE) {
        round_give_up_on(round, node);
    }
}

void round_repeat(struct round *round, int node)
{
    if (round->roster->nodes[node]->place >= 0)
        instruct(round, round->roster->nodes[node]->place);
}
