#include "tests/unit/unit.h"

#include <signal.h>

#include "launcher/core/rank_env.h"
#include "launcher/core/verdict.h"

static void add(struct verdict *verdict, int64_t now_ms, int rank, struct rank_exit exit)
{
    exit.last_words = exit.log_path = "";
    verdict_add_exit(verdict, now_ms, rank, "host", rank, &exit);
}

TEST(the_rank_that_began_to_fail_first_is_the_cause_whenever_it_exits)
{
    struct verdict verdict = {0};
    add(&verdict, 1000, 0, (struct rank_exit){.code = 1, .lost_a_peer = true});
    add(&verdict, 1100, 1, (struct rank_exit){.signal = SIGABRT});
    add(&verdict, 1500, 2,
        (struct rank_exit){.code = 9, .was_failing = true, .failing_for_ms = 600});
    add(&verdict, 1600, 3, (struct rank_exit){.signal = SIGSEGV, .was_told_to_stop = true});
    assert_string_equal(verdict_cause(&verdict)->headline, "rank 2 on host exited with code 9");
    assert_int_equal(verdict_cause(&verdict)->exit_code, 9);
    verdict_clear(&verdict);
}

TEST(a_crash_is_a_ranks_own_even_after_a_complaint_about_a_peer)
{
    struct verdict verdict = {0};
    add(&verdict, 1, 0, (struct rank_exit){.code = 1, .lost_a_peer = true});
    add(&verdict, 2, 1, (struct rank_exit){.signal = SIGSEGV, .lost_a_peer = true});
    assert_string_equal(verdict_cause(&verdict)->headline,
                        "rank 1 on host was killed by signal 11 (SIGSEGV)");
    verdict_clear(&verdict);
}

TEST(clean_exits_and_our_own_signals_are_no_failure)
{
    struct verdict verdict = {0};
    add(&verdict, 1, 0, (struct rank_exit){0});
    add(&verdict, 2, 1, (struct rank_exit){.code = 143, .was_told_to_stop = true});
    assert_null(verdict_cause(&verdict));
    verdict_clear(&verdict);
}

TEST(a_peer_is_blamed_only_by_a_collective_librarys_error)
{
    assert_true(
        verdict_blames_a_peer("x\nRuntimeError: [gloo/pair.cc:1] Connection reset by peer\n"));
    assert_true(
        verdict_blames_a_peer("NCCL error: remote process exited or there was a network error"));
    assert_false(
        verdict_blames_a_peer("backend is gloo\nConnectionResetError: Connection reset by peer"));
    assert_false(verdict_blames_a_peer("NCCL error: unhandled cuda error"));
}

TEST(names_that_look_secret_never_travel)
{
    assert_int_equal(rank_env_travel("TORCH_HUB_TOKEN"), TRAVEL_NEVER);
    assert_int_equal(rank_env_travel("NCCL_IB_PKEY"), TRAVEL_ALWAYS);
    assert_true(rank_env_looks_secret("--api-key") &&
                rank_env_looks_secret("AWS_SECRET_ACCESS_KEY"));
    assert_false(rank_env_looks_secret("--max-tokens") || rank_env_looks_secret("--tokenizer"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rank_that_began_to_fail_first_is_the_cause_whenever_it_exits),
        cmocka_unit_test(a_crash_is_a_ranks_own_even_after_a_complaint_about_a_peer),
        cmocka_unit_test(clean_exits_and_our_own_signals_are_no_failure),
        cmocka_unit_test(a_peer_is_blamed_only_by_a_collective_librarys_error),
        cmocka_unit_test(names_that_look_secret_never_travel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
