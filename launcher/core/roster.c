#include "launcher/core/roster.h"

#include <stdlib.h>

static int add_node(struct roster *roster)
{
    if ((roster->count & (roster->count - 1)) == 0)
        roster->nodes =
            xreallocarray(roster->nodes, 2 * (size_t)roster->count + 1, sizeof *roster->nodes);
    struct node *node = xcalloc(1, sizeof *node);
    node->place = -1;
    roster->nodes[roster->count] = node;
    roster->absent++;
    return roster->count++;
}

void roster_init(struct roster *roster, const struct policy *policy, int own)
{
    *roster = (struct roster){.policy = policy, .own = own, .first = -1};
    do
        add_node(roster);
    while (roster->count < policy->roster);
}

void roster_free(struct roster *roster)
{
    for (int i = 0; i < roster->count; i++) {
        arena_free(&roster->nodes[i]->arena);
        free(roster->nodes[i]);
    }
    free(roster->nodes);
}

static int find_unnumbered(struct roster *roster, const struct node_info *info, struct error *error)
{
    int vacant = -1;
    for (int i = 1; i < roster->count; i++) {
        const struct node *node = roster->nodes[i];
        if (node->state != NODE_ABSENT && token_equal(node->info.token, info->token))
            return i;
        if (vacant < 0 && node->state != NODE_JOINED && node->place < 0)
            vacant = i;
    }
    if (vacant < 0 && roster->count == NODE_LIMIT)
        return error_set(error, "the job already has the limit of %d nodes", NODE_LIMIT);
    return vacant >= 0 ? vacant : add_node(roster);
}

int roster_find(struct roster *roster, int64_t now_ms, const struct node_info *info,
                struct error *error)
{
    const struct policy *policy = roster->policy;
    if (info->min_nodes != policy->min_nodes || info->max_nodes != policy->max_nodes)
        return error_set(error, "%s has --nnodes %d:%d, but the job has %d:%d", info->name,
                         info->min_nodes, info->max_nodes, policy->min_nodes, policy->max_nodes);
    if (info->index < 0 && !policy->roster)
        return find_unnumbered(roster, info, error);
    if (info->index < 0 || info->index >= (policy->roster ? policy->roster : 1))
        return error_set(error, "%s and the first node use different rendezvous flags", info->name);
    const struct node *holder = roster->nodes[info->index];
    if (holder->state == NODE_JOINED && !token_equal(holder->info.token, info->token) &&
        (info->index == roster->own || (!policy->has_one_launcher && !holder->closed_ms &&
                                        now_ms - holder->heard_ms < SILENT_MS)))
        return error_set(error, "%s and %s both have --node-rank %d", holder->info.name, info->name,
                         info->index);
    return info->index;
}

void roster_admit(struct roster *roster, int number, const struct control *join)
{
    struct node *node = roster->nodes[number];
    roster->absent -= node->state == NODE_ABSENT;
    roster->joined++;
    roster->usable += !node->is_barred;
    arena_free(&node->arena);
    *node = (struct node){.state = NODE_JOINED,
                          .place = -1,
                          .is_barred = node->is_barred,
                          .is_set_aside = node->is_barred};
    node->info = control_copy(join, &node->arena).node;
}

void roster_set_aside(struct roster *roster, int number)
{
    struct node *node = roster->nodes[number];
    roster->usable -= node->state == NODE_JOINED && !node->is_set_aside;
    node->is_set_aside = true;
}

void roster_set_silent(struct roster *roster, int number, bool is_silent)
{
    roster->silent += is_silent - roster->nodes[number]->is_silent;
    roster->nodes[number]->is_silent = is_silent;
}

void roster_lose(struct roster *roster, int number)
{
    roster_set_aside(roster, number);
    roster_set_silent(roster, number, false);
    roster->nodes[number]->state = NODE_LOST;
    roster->joined--;
}

static bool is_willing(const struct node *node)
{
    return node->state == NODE_JOINED && !node->is_leaving;
}

int roster_count_willing(const struct roster *roster)
{
    int count = 0;
    for (int i = 0; i < roster->count; i++)
        count += is_willing(roster->nodes[i]);
    return count;
}

void roster_recall(struct roster *roster)
{
    int needed = roster->policy->min_nodes;
    for (int i = 0; i < roster->count && roster->usable < needed && roster->joined >= needed; i++)
        if (is_willing(roster->nodes[i]) && roster->nodes[i]->is_set_aside) {
            roster->nodes[i]->is_set_aside = false;
            roster->usable++;
        }
}

static bool is_usable(const struct node *node)
{
    return node->state == NODE_JOINED && !node->is_set_aside;
}

int roster_pick(const struct roster *roster, int *numbers)
{
    int count = 0;
    if (roster->first >= 0 && is_usable(roster->nodes[roster->first]))
        numbers[count++] = roster->first;
    for (int spares = 0; spares <= 1; spares++)
        for (int i = 0; i < roster->count && count < roster->policy->max_nodes; i++)
            if (i != roster->first && is_usable(roster->nodes[i]) &&
                roster->nodes[i]->info.is_spare == spares)
                numbers[count++] = i;
    return count;
}
