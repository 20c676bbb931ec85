#include "trainer/run/train.h"

#include <stdlib.h>

#include "base/clock.h"
#include "rendezvous/ddheartbeat.h"
#include "trainer/run/resume.h"
#include "trainer/run/saver.h"
#include "trainer/run/shares.h"

/* What each rank tells the others once it has done its share. */
struct report {
    struct tally tally;
    int64_t speed;
    int32_t save_due, save_asked;
};

struct loop {
    struct run run;
    struct saver saver;
    struct shares shares;
    struct meter meter;
    int64_t *chosen; /* [batch] */
    struct task *tasks;
    struct report *reports; /* [ranks] */
    int64_t *speeds;
    int64_t saved_at_ms;
    bool save_due, diverged, told_of_shares, metrics_failing;
    ddlora_step_fn *on_step;
    void *context;
};

/* Runs this rank's share of the samples in `chosen`. */
static int run_share(struct loop *loop, struct samples *samples, int count, struct pass pass,
                     struct tally *tally, struct error *error)
{
    struct run *run = &loop->run;
    for (int i = 0; i < count; i++) {
        int64_t sample = loop->chosen[i];
        loop->tasks[i] =
            (struct task){sample, run->family->sample_cost(run->model, samples, sample)};
    }
    int mine = shares_take(&loop->shares, run->job->place.rank, loop->tasks, count);
    int64_t work = 0;
    for (int i = 0; i < mine; i++) {
        loop->chosen[i] = loop->tasks[i].sample;
        work += loop->tasks[i].cost;
    }
    double start = clock_now_seconds();
    if (mine && run->family->run(run->model, samples, loop->chosen, mine, pass, tally, error) < 0)
        return -1;
    if (pass.backward) {
        double seconds = clock_now_seconds() - start;
        meter_add(&loop->meter, work, seconds);
        ddheartbeat(run->history.step + 1, seconds, work);
    }
    return 0;
}

/* Replaces this rank's report by the sum of all, taken in rank order. */
static int exchange(struct loop *loop, struct report *report, struct error *error)
{
    if (group_gather(&loop->run.group, report, sizeof *report, loop->reports, error) < 0)
        return -1;
    *report = (struct report){0};
    for (int rank = 0; rank < loop->shares.ranks; rank++) {
        const struct report *theirs = &loop->reports[rank];
        report->tally.loss += theirs->tally.loss;
        report->tally.weight += theirs->tally.weight;
        report->tally.tokens += theirs->tally.tokens;
        report->save_due |= theirs->save_due;
        report->save_asked |= theirs->save_asked;
        loop->speeds[rank] = theirs->speed;
    }
    return 0;
}

static int diverge(struct loop *loop, const char *what, int64_t step, struct error *error)
{
    loop->diverged = true;
    group_farewell(&loop->run.group);
    return error_set(error,
                     "the %s is not finite at step %lld; nothing more was saved, and a lower --lr "
                     "may help",
                     what, (long long)step);
}

static bool evaluation_due(const struct run *run)
{
    int64_t step = run->history.step, every = run->options->eval_every;
    return run->held_out && isnan(run->history.records[step].eval_loss) &&
           (step == 0 || step == run->lr.steps || (every && step % every == 0));
}

static int evaluate(struct loop *loop, struct error *error)
{
    struct run *run = &loop->run;
    struct pass pass = {.key = random_at(run->options->seed, STREAM_EVALUATION)};
    struct report report = {0};
    for (int64_t next = 0; next < run->held_out->count;) {
        int count = 0;
        while (count < run->order.batch && next < run->held_out->count)
            loop->chosen[count++] = next++;
        if (run_share(loop, run->held_out, count, pass, &report.tally, error) < 0)
            return -1;
    }
    if (exchange(loop, &report, error) < 0)
        return -1;
    double loss = report.tally.loss / report.tally.weight;
    if (!isfinite(loss))
        return diverge(loop, "held-out loss", run->history.step, error);
    run->history.records[run->history.step].eval_loss = loss;
    run->is_as_resumed = false;
    if (run->history.step == 0)
        job_announce(run->job, "held-out loss before training: %.4f", loss);
    return 0;
}

/* Of the step in progress, once it is complete. */
static bool save_is_due(const struct loop *loop)
{
    struct interval every = loop->run.options->save_every;
    return every.steps ? (loop->run.history.step + 1) % every.steps == 0
                       : clock_now_ms() - loop->saved_at_ms >= every.duration_ms;
}

static void start_save(struct loop *loop)
{
    saver_start(&loop->saver);
    loop->saved_at_ms = clock_now_ms();
}

static void learn_speeds(struct loop *loop)
{
    struct shares *shares = &loop->shares;
    if (loop->run.options->shares == SHARES_BY_SPEED)
        shares_learn(shares, loop->speeds);
    if (!shares->uneven || loop->told_of_shares)
        return;
    int slowest = 0, fastest = 0;
    for (int rank = 1; rank < shares->ranks; rank++) {
        slowest = shares->weights[rank] < shares->weights[slowest] ? rank : slowest;
        fastest = shares->weights[rank] > shares->weights[fastest] ? rank : fastest;
    }
    job_announce(loop->run.job, "rank %d has %d%% of rank %d's speed: sharing batches out by speed",
                 slowest, (int)(100 * shares->weights[slowest] / shares->weights[fastest]),
                 fastest);
    loop->told_of_shares = true;
}

/* Leaves the whole batch's gradient in the adapter, and its totals in the report. */
static int find_gradient(struct loop *loop, struct report *report, struct error *error)
{
    struct run *run = &loop->run;
    struct adapter *adapter = run->model->adapter;
    int64_t done = run->history.step;
    struct pass pass = {true, random_at(random_at(run->options->seed, STREAM_STEPS), done)};
    int count = order_batch(&run->order, done, loop->chosen);
    if (run_share(loop, run->data, count, pass, &report->tally, error) < 0)
        return -1;
    report->speed = meter_speed(&loop->meter);
    report->save_due = save_is_due(loop);
    report->save_asked = __atomic_exchange_n(&run->job->save, 0, __ATOMIC_RELAXED);
    if (exchange(loop, report, error) < 0)
        return -1;
    learn_speeds(loop);
    return group_sum(&run->group, adapter->gradients, adapter->length, error);
}

/* The adapter and optimizer change only at the end, so a failure leaves the last step whole. */
static int take_step(struct loop *loop, struct error *error)
{
    struct run *run = &loop->run;
    if (loop->save_due)
        start_save(loop);
    double start = clock_now_seconds();
    struct report report = {0};
    if (find_gradient(loop, &report, error) < 0)
        return -1;
    struct update update = {.step = run->history.step + 1,
                            .lr = optimizer_lr(&run->lr, run->history.step + 1),
                            .weight_decay = run->options->weight_decay,
                            .clip = run->options->clip,
                            .weight = report.tally.weight};
    double loss = report.tally.loss / report.tally.weight;
    if (optimizer_measure(&run->optimizer, &update, error) < 0)
        return -1;
    if (!isfinite(loss) || !isfinite(update.grad_norm))
        return diverge(loop, isfinite(loss) ? "gradient" : "loss", update.step, error);
    /* A regular save appears only now that its adapter has been seen to give a finite loss. */
    double paused = clock_now_seconds();
    saver_approve(&loop->saver);
    saver_let_go(&loop->saver);
    start += clock_now_seconds() - paused;
    optimizer_apply(&run->optimizer, &update);
    run->is_as_resumed = false;
    history_add(&run->history, (struct record){.loss = loss,
                                               .grad_norm = update.grad_norm,
                                               .lr = update.lr,
                                               .tokens = (double)report.tally.tokens,
                                               .seconds = clock_now_seconds() - start,
                                               .eval_loss = NAN});
    loop->save_due = report.save_due && !report.save_asked;
    if (report.save_asked) {
        job_announce(run->job, "saving step %lld, as asked", (long long)update.step);
        start_save(loop);
        saver_approve(&loop->saver);
    }
    return 0;
}

/* A full disk is told once, and ends nothing. */
static void write_metrics(struct loop *loop)
{
    struct run *run = &loop->run;
    struct error error;
    bool failed = output_may_write(&run->output) &&
                  history_write(&run->history, run->output.folder, &error) < 0;
    if (failed && !loop->metrics_failing)
        job_note(run->job, "%s", error.text);
    loop->metrics_failing = failed;
}

static void tell_step(const struct loop *loop)
{
    const struct run *run = &loop->run;
    const struct record *record = &run->history.records[run->history.step];
    struct ddlora_step step = {.step = run->history.step,
                               .steps = run->lr.steps,
                               .tokens = (int64_t)record->tokens,
                               .loss = record->loss,
                               .grad_norm = record->grad_norm,
                               .lr = record->lr,
                               .seconds = record->seconds,
                               .eval_loss = record->eval_loss};
    if (!loop->on_step || run->job->place.rank != 0)
        return;
    /* The callback may block on its output, and a signal must be able to interrupt that. */
    sigset_t ours;
    pthread_sigmask(SIG_SETMASK, &run->job->signals.callers_mask, &ours);
    loop->on_step(loop->context, &step);
    pthread_sigmask(SIG_SETMASK, &ours, NULL);
}

static int take_all_steps(struct loop *loop, struct error *error)
{
    struct run *run = &loop->run;
    for (int64_t first = run->history.step;;) {
        if (evaluation_due(run) && evaluate(loop, error) < 0)
            return -1;
        write_metrics(loop);
        if (run->output.is_taken)
            return error_set(error, "%s was removed or unlocked, and now belongs to another run",
                             run->output.folder);
        if (run->history.step > first)
            tell_step(loop);
        saver_collect(&loop->saver, false);
        if (run->history.step == run->lr.steps)
            return 0;
        if (run->job->stop)
            return error_set(error, "stopped");
        if (take_step(loop, error) < 0)
            return -1;
    }
}

static int finish(struct loop *loop, struct error *error)
{
    struct run *run = &loop->run;
    if (saver_save(&loop->saver, error) < 0 ||
        (run->output.is_writer && history_write(&run->history, run->output.folder, error) < 0))
        return -1;
    group_farewell(&run->group);
    double before = run->history.records[0].eval_loss;
    double after = run->history.records[run->history.step].eval_loss;
    if (!isnan(after) && (isnan(before) || run->eval_data_changed))
        job_announce(run->job, "held-out loss: %.4f", after);
    else if (!isnan(after))
        job_announce(run->job, "held-out loss: %.4f before, %.4f after", before, after);
    job_announce(run->job, "the adapter is in %s", run->output.folder);
    return 0;
}

static int prepare(struct loop *loop, struct ddlora *job, struct error *error)
{
    struct run *run = &loop->run;
    if (run_open(run, job, error) < 0 || resume(run, error) < 0 || run_load(run, error) < 0)
        return -1;
    if (run->is_as_resumed && run->history.step == run->lr.steps && !evaluation_due(run))
        history_adopt(&run->history, run->output.folder);
    loop->saver.run = run;
    shares_start(&loop->shares, job->place.ranks);
    loop->chosen = xcalloc(run->order.batch, sizeof *loop->chosen);
    loop->tasks = xcalloc(run->order.batch, sizeof *loop->tasks);
    loop->reports = xcalloc(job->place.ranks, sizeof *loop->reports);
    loop->speeds = xcalloc(job->place.ranks, sizeof *loop->speeds);
    loop->saved_at_ms = clock_now_ms();
    return 0;
}

int train(struct ddlora *job, ddlora_step_fn *on_step, void *context)
{
    struct error *error = &job->error;
    struct loop loop = {.on_step = on_step, .context = context};
    int result = prepare(&loop, job, error);
    job->training = result == 0;
    if (result == 0 && (result = take_all_steps(&loop, error)) == 0) {
        result = finish(&loop, error);
    } else if (job->training && !loop.diverged) {
        saver_rescue(&loop.saver);
    }
    saver_collect(&loop.saver, true);
    run_close(&loop.run);
    shares_free(&loop.shares);
    free(loop.chosen);
    free(loop.tasks);
    free(loop.reports);
    free(loop.speeds);
    return result;
}
