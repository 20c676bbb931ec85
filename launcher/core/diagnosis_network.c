/* The doctor's checks of the network. Each node has tested its link with the next one. */
#include <math.h>
#include <string.h>

#include "launcher/core/diagnosis_checks.h"

static const double SKEW_SECONDS = 1;
static const double SLOW_GBPS = 0.8;
static const double ODD_PART = 0.25, ODD_GBPS = 5; /* one stream scatters a lot above this */

static const json_t *link_of(const json_t *node)
{
    return json_object_get(node, "link");
}

static const char *next_host(const struct diagnosis *d, size_t at)
{
    return json_text_at(json_array_get(d->nodes, at + 1 < d->count ? at + 1 : 0), "host");
}

static void check_interfaces(struct diagnosis *d)
{
    json_t *node;
    size_t at;
    d->check = "interface";
    json_array_foreach (d->nodes, at, node) {
        int mbps = json_int_at(node, "speed_mbps");
        const char *speed = mbps ? arena_printf(&d->arena, ", %g Gb/s", mbps / 1000.0) : "";
        if (json_object_get(node, "interface_problem"))
            diagnosis_add(d, node, LEVEL_FAIL, "unset it, or give the host iface=", "%s",
                          json_text_at(node, "interface_problem"));
        else
            diagnosis_add(
                d, node,
                json_is_true(json_object_get(node, "is_last_resort")) ? LEVEL_NOTE : LEVEL_OK,
                "it looks like a VPN or a container bridge, which is slow; iface= chooses another",
                "%s%s", json_text_at(node, "interface"), speed);
    }
}

static void check_firewalls(struct diagnosis *d)
{
    json_t *node;
    size_t at;
    d->check = "firewall";
    json_array_foreach (d->nodes, at, node) {
        if (json_object_get(link_of(node), "error"))
            diagnosis_add(d, node, LEVEL_FAIL, "allow TCP on every port between the nodes",
                          "cannot reach %s on a free port: %s", next_host(d, at),
                          json_text_at(link_of(node), "error"));
        else if (link_of(node))
            diagnosis_add(d, node, LEVEL_OK, NULL, "free ports are open");
    }
}

static void check_routes(struct diagnosis *d)
{
    json_t *node;
    size_t at;
    d->check = "route";
    json_array_foreach (d->nodes, at, node) {
        const char *source = json_text_at(link_of(node), "source");
        if (*source && strcmp(source, json_text_at(node, "address")) != 0)
            diagnosis_add(d, node, LEVEL_NOTE,
                          "NCCL follows the routing table: give each interface its own subnet, or "
                          "add a route",
                          "traffic to %s leaves from %s, not from %s (%s)", next_host(d, at),
                          source, json_text_at(node, "address"), json_text_at(node, "interface"));
        else if (*source)
            diagnosis_add(d, node, LEVEL_OK, NULL, "over the chosen interface");
    }
}

static bool is_black_hole(const json_t *node)
{
    return json_object_get(link_of(node), "gbps") && json_number_at(link_of(node), "gbps") <= 0;
}

static void check_mtus(struct diagnosis *d)
{
    const char **mtus = arena_array(&d->arena, d->count, sizeof *mtus);
    json_t *node;
    size_t at;
    d->check = "MTU";
    json_array_foreach (d->nodes, at, node)
        mtus[at] = link_of(node) ? arena_printf(&d->arena, "%d", json_int_at(node, "mtu")) : "";
    const char *usual = diagnosis_usual(d, mtus);
    json_array_foreach (d->nodes, at, node) {
        if (is_black_hole(node))
            diagnosis_add(d, node, LEVEL_FAIL,
                          "a switch or tunnel has a smaller MTU: raise it, or lower the nodes' "
                          "with `ip link set NAME mtu N`",
                          "%s, but only small packets arrive from %s", mtus[at], next_host(d, at));
        else if (*mtus[at] && strcmp(mtus[at], usual) != 0)
            diagnosis_add(d, node, LEVEL_NOTE, "make them equal with `ip link set NAME mtu N`",
                          "%s, where others have %s", mtus[at], usual);
        else if (*mtus[at])
            diagnosis_add(d, node, LEVEL_OK, NULL, "%s", mtus[at]);
    }
}

static void check_bandwidths(struct diagnosis *d)
{
    double *rates = arena_array(&d->arena, d->count, sizeof *rates), low = NAN, high = NAN;
    json_t *node;
    size_t at;
    d->check = "bandwidth";
    json_array_foreach (d->nodes, at, node) {
        double gbps = json_number_at(link_of(node), "gbps");
        rates[at] = gbps > 0 ? gbps : NAN;
    }
    double usual = diagnosis_median(d, rates, d->count), odd = fmin(ODD_PART * usual, ODD_GBPS);
    for (at = 0; at < d->count; at++)
        if (rates[at] >= odd) {
            low = fmin(low, rates[at]);
            high = fmax(high, rates[at]);
        }
    json_array_foreach (d->nodes, at, node) {
        if (rates[at] < odd)
            diagnosis_add(d, node, LEVEL_FAIL,
                          "check both hosts' cables, negotiated speed (ethtool) and other traffic",
                          "%.3g Gb/s from %s, where others get %.3g", rates[at], next_host(d, at),
                          usual);
        else if (rates[at] >= odd)
            diagnosis_add(d, node, usual < SLOW_GBPS ? LEVEL_NOTE : LEVEL_OK,
                          "enough for LoRA's small gradients, but slow for a whole model's",
                          "%.3g to %.3g Gb/s in one TCP stream", low, high);
    }
}

/* Differences add up round the ring, as far as its first broken link. */
static void check_clocks(struct diagnosis *d)
{
    double *ahead = arena_array(&d->arena, d->count + 1, sizeof *ahead);
    json_t *node;
    size_t at;
    d->check = "clock";
    json_array_foreach (d->nodes, at, node) {
        const json_t *step = json_object_get(link_of(node), "clock_ahead");
        ahead[at + 1] = step ? ahead[at] + json_number_value(step) : NAN;
    }
    double usual = diagnosis_median(d, ahead, d->count);
    json_array_foreach (d->nodes, at, node) {
        double skew = ahead[at] - usual;
        if (fabs(skew) >= SKEW_SECONDS)
            diagnosis_add(d, node, LEVEL_NOTE, "run NTP, or logs and file times will disagree",
                          "%.1f s %s the others", fabs(skew), skew > 0 ? "ahead of" : "behind");
        else if (!isnan(skew))
            diagnosis_add(d, node, LEVEL_OK, NULL, "within %g s", SKEW_SECONDS);
    }
}

void diagnosis_of_network(struct diagnosis *d)
{
    if (d->count < 2)
        return;
    check_interfaces(d);
    check_firewalls(d);
    check_routes(d);
    check_mtus(d);
    check_bandwidths(d);
    check_clocks(d);
}
