/* The doctor's findings for faults that need hardware, or clocks of their own. */
#include "base/buffer.h"
#include "base/json_text.h"
#include "launcher/core/diagnosis.h"
#include "tests/unit/unit.h"

/* In these, ' stands for ". */
static const char SOUND[] =
    "{'interface':'ib0','address':'10.0.0.1','mtu':9000,'has_ddtrain':true,'driver':'570',"
    " 'link':{'source':'10.0.0.1','gbps':20.0,'clock_ahead':0.001},"
    " 'gpus':[{'index':0,'model':'H100','reading':[35,0,345,1,0,4,false,false],'pids':[]}],"
    " 'software':{'python':'3.12.1','torch':'2.13.0','nccl':'2.29.7','sees_gpus':true},"
    " 'rdma_ports':8,'rdma_rate':'400 Gb/sec','rdma_devices':true,'memlock_bytes':-1.0,"
    " 'shm_bytes':1e11,'workdir_bytes':1e12,'tmp_bytes':1e11,"
    " 'speeds':[{'device':'H100','tokens':4096,'compute_seconds':0.1,'sum_seconds':0.002}]}";

static json_t *parse(const char *text)
{
    char *copy = xstrdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *value = json_loads(copy, 0, NULL);
    free(copy);
    assert_non_null(value);
    return value;
}

/* Four nodes, of which n2 and n3 are changed so. Checks all that is not ok. */
static void check(const char *second, const char *third, const char *expected)
{
    const char *changes[] = {"{}", second, third, "{}"};
    json_t *nodes = json_array(), *finding;
    for (int i = 0; i < 4; i++) {
        json_t *node = parse(SOUND), *change = parse(changes[i]);
        json_object_update_recursive(node, change);
        json_object_set_new(node, "host", json_sprintf("n%d", i + 1));
        json_array_append_new(nodes, node);
        json_decref(change);
    }
    json_t *findings = diagnosis_make(nodes, &(struct strv){0});
    struct buffer text = {0};
    size_t at;
    json_array_foreach (findings, at, finding)
        if (strcmp(json_text_at(finding, "level"), "ok") != 0) {
            assert_true(*json_text_at(finding, "cure"));
            buffer_printf(&text, "%s%s %s %s: %s", text.length ? "\n" : "",
                          json_text_at(finding, "level"), json_text_at(finding, "check"),
                          json_text_at(finding, "hosts"), json_text_at(finding, "text"));
        } else if (!*expected) {
            assert_string_equal(json_text_at(finding, "hosts"), "n[1-4]");
        }
    assert_string_equal(buffer_text(&text), expected);
    buffer_free(&text);
    json_decref(findings);
    json_decref(nodes);
}

TEST(equal_nodes_fold_despite_the_scatter_of_measurements)
{
    check("{'link':{'gbps':11.0},'workdir_bytes':3e11}",
          "{'speeds':[{'device':'H100','tokens':4096,'compute_seconds':0.11,'sum_seconds':0.1}]}",
          "");
}

TEST(the_odd_link_is_shown)
{
    check("{'link':{'gbps':0.94}}", "{}",
          "FAIL bandwidth n2: 0.94 Gb/s from n3, where others get 20");
    check("{'link':{'clock_ahead':-90.0}}", "{'link':{'clock_ahead':90.0}}",
          "note clock n3: 90.0 s behind the others");
    check("{}", "{'link':{'source':'10.0.0.9'}}",
          "note route n3: traffic to n4 leaves from 10.0.0.9, not from 10.0.0.1 (ib0)");
}

TEST(the_odd_node_is_shown)
{
    check("{'software':{'nccl':'2.20.5'}}", "{}", "FAIL NCCL n2: 2.20.5, where others have 2.29.7");
    check("{'rdma_ports':7}", "{'memlock_bytes':8388608.0}",
          "note RDMA n2: 7 x 400 Gb/sec, where others have 8 x 400 Gb/sec\nFAIL memlock n3: 8 MiB");
    check("{'workdir_bytes':1048576.0}", "{'workdir_bytes':1048576.0}",
          "FAIL workdir n[2-3]: 1 MiB free");
    check(
        "{'software':{'error':'status 1: ImportError'}}", "{'driver_problem':'nvidia-smi hung'}",
        "FAIL driver n3: nvidia-smi hung\nFAIL torch n2: cannot be loaded: status 1: ImportError");
}

TEST(a_slow_gpu_is_judged_within_its_model)
{
    check("{'speeds':[{'device':'H100','compute_seconds':0.13,'sum_seconds':0.002}]}",
          "{'speeds':[{'device':'A40','compute_seconds':0.4,'sum_seconds':0.002}]}",
          "FAIL speed n2: GPU 0 takes 30% longer than the others of its model");
    check("{'speeds':[{'error':'status 1: no memory'}]}", "{'speeds':[null]}",
          "FAIL all-reduce n2: ddtrain failed: status 1: no memory");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_nodes_fold_despite_the_scatter_of_measurements),
        cmocka_unit_test(the_odd_link_is_shown),
        cmocka_unit_test(the_odd_node_is_shown),
        cmocka_unit_test(a_slow_gpu_is_judged_within_its_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
