/* The source is cut into pieces of text and tags, which are then run. Whitespace follows
 * transformers' settings, trim_blocks and lstrip_blocks. */
#include "trainer/data/jinja.h"

#include <stdlib.h>

#include "base/arena.h"
#include "base/strv.h"
#include "trainer/data/jinja_expression.h"
#include "trainer/data/json_fields.h"
#include "trainer/data/whitespace.h"

/* A tag's kind is its second character. */
enum { TEXT = 0, OUTPUT = '{', STATEMENT = '%', COMMENT = '#' };

struct piece {
    char kind;
    const char *text;
    struct piece *next;
};

struct rendering {
    struct jinja jinja;
    struct arena arena;
    struct piece **tail;       /* while cutting */
    const struct piece *piece; /* the next to run */
    struct buffer *out;
};

static void add_piece(struct rendering *rendering, char kind, const char *start, const char *end)
{
    struct piece *piece = arena_array(&rendering->arena, 1, sizeof *piece);
    piece->kind = kind;
    piece->text = arena_copy(&rendering->arena, start, (size_t)(end - start));
    *rendering->tail = piece;
    rendering->tail = &piece->next;
}

/* Jinja reads every kind of line end as \n, and drops one at the very end. */
static const char *with_plain_line_ends(struct arena *arena, const char *source)
{
    char *copy = arena_strdup(arena, source), *end = copy;
    for (; *source; source++)
        if (source[0] != '\r' || source[1] != '\n')
            *end++ = *source == '\r' ? '\n' : *source;
    end -= end > copy && end[-1] == '\n';
    *end = '\0';
    return copy;
}

static const char *find_tag(const char *text)
{
    while (*(text = strchrnul(text, '{')) && !(text[1] && strchr("{%#", text[1])))
        text++;
    return text;
}

/* The two characters that close a tag, outside its strings; or NULL. */
static const char *find_closer(const char *text, char kind)
{
    for (char quote = '\0'; *text; text++) {
        if (quote && *text == '\\' && text[1])
            text++;
        else if (quote)
            quote = *text == quote ? '\0' : quote;
        else if (kind != COMMENT && (*text == '\'' || *text == '"'))
            quote = *text;
        else if (text[0] == (kind == OUTPUT ? '}' : kind) && text[1] == '}')
            return text;
    }
    return NULL;
}

/* Where the text from `start` ends, once the tag after it has taken its whitespace. */
static const char *text_end(const char *source, const char *start, const char *tag)
{
    const char *end = tag;
    if (!*tag || tag[2] == '+' || (tag[1] == OUTPUT && tag[2] != '-'))
        return end;
    while (end > start && strchr(tag[2] == '-' ? ASCII_SPACES : " \t", end[-1]))
        end--;
    return tag[2] == '-' || end == source || end[-1] == '\n' ? end : tag;
}

static void cut_into_pieces(struct rendering *rendering, const char *source)
{
    for (const char *next = source; *next;) {
        const char *tag = find_tag(next);
        add_piece(rendering, TEXT, next, text_end(source, next, tag));
        if (!*tag)
            return;
        const char *body = tag + 2 + (tag[2] == '-' || tag[2] == '+');
        const char *closer = find_closer(body, tag[1]);
        if (!closer) {
            jinja_fail(&rendering->jinja, "a tag in it is not closed");
            return;
        }
        bool strips = closer > body && closer[-1] == '-';
        if (tag[1] != COMMENT)
            add_piece(rendering, tag[1], body, closer - strips);
        next = closer + 2;
        next += strips ? strspn(next, ASCII_SPACES) : tag[1] != OUTPUT && *next == '\n';
    }
}

static void emit(struct rendering *rendering, const char *text)
{
    if (jinja_spend(&rendering->jinja, strlen(text)))
        buffer_add_text(rendering->out, text);
}

static json_t *last_expression(struct jinja *jinja)
{
    json_t *value = jinja_expression(jinja);
    jinja_expect(jinja, "");
    return value;
}

static const char *run_block(struct rendering *rendering, bool live);

static void expect_end(struct jinja *jinja, const char *found, const char *wanted)
{
    if (strcmp(found, wanted) != 0)
        jinja_fail(jinja, "its blocks do not match up at '%s'", *found ? found : wanted);
}

static void run_if(struct rendering *rendering, bool live)
{
    const char *word = "elif";
    while (strcmp(word, "elif") == 0) {
        bool taken = live && value_is_truthy(last_expression(&rendering->jinja));
        word = run_block(rendering, taken);
        live &= !taken;
    }
    if (strcmp(word, "else") == 0)
        word = run_block(rendering, live);
    expect_end(&rendering->jinja, word, "endif");
}

static json_t *describe_loop(const json_t *items, int at)
{
    int count = (int)json_array_size(items);
    return json_pack("{si si si si si sb sb sO* sO*}", "index0", at, "index", at + 1, "revindex0",
                     count - at - 1, "revindex", count - at, "length", count, "first", at == 0,
                     "last", at == count - 1, "previtem", json_array_get(items, (size_t)at - 1),
                     "nextitem", json_array_get(items, (size_t)at + 1));
}

/* Each round has a scope of its own: what it sets is gone in the next. */
static void run_rounds(struct rendering *rendering)
{
    struct jinja *jinja = &rendering->jinja;
    const char *name = jinja_name(jinja);
    jinja_expect(jinja, "in");
    bool is_filtered = strstr(jinja->next, " if ");
    json_t *items = last_expression(jinja), *outer = jinja->scope;
    if (is_filtered || (items && !json_is_array(items)))
        jinja_fail(jinja, "it has a loop that is not simply over a list");
    const struct piece *body = rendering->piece;
    for (size_t i = 0; i < json_array_size(items) && !jinja->failed; i++) {
        jinja->scope = jinja_keep(jinja, json_copy(outer));
        json_object_set(jinja->scope, name, json_array_get(items, i));
        json_object_set(jinja->scope, "loop", jinja_keep(jinja, describe_loop(items, (int)i)));
        run_block(rendering, true);
        rendering->piece = body;
    }
    jinja->scope = outer;
}

static void run_set(struct jinja *jinja)
{
    const char *name = jinja_name(jinja);
    jinja_expect(jinja, "=");
    json_t *value = last_expression(jinja);
    if (value)
        json_object_set(jinja->scope, name, value);
    else
        json_object_del(jinja->scope, name);
}

static void run_statement(struct rendering *rendering, const char *word, bool live)
{
    if (strcmp(word, "if") == 0) {
        run_if(rendering, live);
    } else if (strcmp(word, "for") == 0) {
        if (live)
            run_rounds(rendering);
        expect_end(&rendering->jinja, run_block(rendering, false), "endfor");
    } else if (strcmp(word, "generation") == 0) {
        expect_end(&rendering->jinja, run_block(rendering, live), "endgeneration");
    } else if (live && strcmp(word, "set") == 0) {
        run_set(&rendering->jinja);
    } else if (live) {
        jinja_fail(&rendering->jinja, "it uses '%s', which we do not follow", word);
    }
}

/* Runs pieces, or only passes over them unless `live`, up to a statement that ends a block. Returns
 * that statement's word, or "". */
static const char *run_block(struct rendering *rendering, bool live)
{
    struct jinja *jinja = &rendering->jinja;
    const char *ending = "";
    if (!jinja_descend(jinja))
        return ending;
    while (!*ending && rendering->piece && jinja_spend(jinja, 1 + strlen(rendering->piece->text))) {
        const struct piece *piece = rendering->piece;
        rendering->piece = piece->next;
        jinja->next = piece->text;
        if (piece->kind == STATEMENT) {
            const char *word = jinja_name(jinja);
            if (text_starts_with(word, "end") || !strcmp(word, "else") || !strcmp(word, "elif"))
                ending = word;
            else
                run_statement(rendering, word, live);
        } else if (live) {
            emit(rendering,
                 piece->kind == TEXT ? piece->text : jinja_text(jinja, last_expression(jinja)));
        }
    }
    jinja->depth--;
    return ending;
}

int jinja_render(const char *source, json_t *variables, struct buffer *out, struct error *error)
{
    struct piece *first = NULL;
    struct rendering rendering = {
        .jinja = {.values = json_array(), .error = error}, .tail = &first, .out = out};
    struct jinja *jinja = &rendering.jinja;
    jinja->scope = jinja_keep(jinja, json_copy(variables));
    /* Templates ask whether these are defined. */
    json_object_set_new(jinja->scope, "strftime_now", json_true());
    json_object_set_new(jinja->scope, "raise_exception", json_true());

    cut_into_pieces(&rendering, with_plain_line_ends(&rendering.arena, source));
    rendering.piece = first;
    expect_end(jinja, run_block(&rendering, true), "");
    json_decref(jinja->values);
    arena_free(&rendering.arena);
    return jinja->raised ? JINJA_RAISED : jinja->failed ? -1 : 0;
}
