#include "guard.h"

#include "listing.h"
#include "saving.h"

#include <cJSON.h>
#include <libgen.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* A file that an output would replace. Names can't tell: links and dots give a file many. */
typedef struct {
    dev_t device;
    ino_t number;
    const char *flag;
} target;

static void *targets; /* a tree */
static bool inputs_may_follow;

static int compare_targets(const void *first, const void *second) {
    const target *a = first, *b = second;
    return a->device != b->device ? (a->device > b->device) - (a->device < b->device)
                                  : (a->number > b->number) - (a->number < b->number);
}

static void add_target(const char *flag, const char *path) {
    struct stat facts;
    if (stat(path, &facts) || !S_ISREG(facts.st_mode))
        return;
    target *added = allocated(malloc(sizeof *added));
    *added = (target){facts.st_dev, facts.st_ino, flag};
    allocated(tsearch(added, &targets, compare_targets));
}

void guard_input(const char *path) {
    struct stat facts;
    if (!targets || stat(path, &facts))
        return;
    target *const *found = tfind(&(target){facts.st_dev, facts.st_ino}, &targets, compare_targets);
    if (found)
        die(EXIT_USAGE, "%s would replace %s, which is an input: choose another name", (*found)->flag, path);
}

/* ---------------------------------------------------------------- names */

/* The same for all names of a file, also of one that is yet to be made. */
static char *full_name(const char *path) {
    char *name = realpath(path, NULL), *copy = formatted("%s", path), *folder = realpath(dirname(copy), NULL);
    const char *slash = strrchr(path, '/');
    name = name ? name : formatted("%s/%s", folder ? folder : copy, slash ? slash + 1 : path);
    free(folder);
    free(copy);
    return name;
}

/* Is it `first`, or what that becomes for a later input? */
static bool is_numbered(const char *path, const char *first) {
    const char *dash = strrchr(path, '-');
    char *later = numbered_name(first, dash ? strtoll(dash + 1, NULL, 10) : 1);
    const bool is = !strcmp(path, later);
    free(later);
    return is;
}

static void check_names(const arguments *args) {
    const char *const flags[] = {"--save", "--save-input", "--draw"};
    const char *const paths[] = {args->picture ? args->picture : args->save, args->save_input, args->draw};
    char *names[3] = {0};
    for (int i = 0; i < 3; i++) {
        if (!paths[i])
            continue;
        if (paths[i] != args->draw && paths[i] != args->picture && has_image_extension(paths[i]))
            usage_error("%s writes a .npy %sfile, but %s is named like %s image", flags[i], i ? "" : "or .png ",
                        paths[i], i ? "an" : "another kind of");
        if (paths[i] == args->draw && has_extension(paths[i], "npy"))
            usage_error("--draw writes an image, but %s is named like a tensor", paths[i]);
        if (paths[i] == args->before_inputs && is_foreign(paths[i]))
            die(EXIT_USAGE,
                "%s would replace %s, which looks like the first of the inputs: name the output, or put %s last",
                flags[i], paths[i], flags[i]);
        names[i] = full_name(paths[i]);
        for (int other = 0; other < i; other++)
            if (names[other] && !strcmp(names[other], names[i]))
                usage_error("%s and %s name the same file", flags[other], flags[i]);
        add_target(flags[i], paths[i]);
    }
    if (args->picture && args->draw && (is_numbered(names[0], names[2]) || is_numbered(names[2], names[0])))
        usage_error("--save and --draw would name the same file for different inputs");
    for (int i = 0; i < 3; i++)
        free(names[i]);
}

/* OUT-2.png and so on. */
static void add_later_targets(const char *flag, const char *first) {
    const char *slash = strrchr(first, '/'), *base = slash ? slash + 1 : first;
    char *folder = formatted("%.*s.", (int)(base - first), first);
    DIR *entries = opendir(folder);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        char *path = formatted("%.*s%s", (int)(base - first), first, entry->d_name);
        if (is_numbered(path, first))
            add_target(flag, path);
        free(path);
    }
    if (entries)
        closedir(entries);
    free(folder);
}

/* ---------------------------------------------------------------- inputs */

static void guard_beside(const char *model, const cJSON *object, const char *key) {
    const char *name = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(object, key)),
               *slash = strrchr(model, '/');
    if (!name)
        return;
    char *path = formatted("%.*s%s", slash && *name != '/' ? (int)(slash + 1 - model) : 0, model, name);
    guard_input(path);
    free(path);
}

static void guard_model(const char *path) {
    guard_input(path);
    char *text = NULL;
    FILE *file = fopen(path, "re");
    cJSON *model = file && getdelim(&text, &(size_t){0}, 0, file) > 0 ? cJSON_Parse(text) : NULL;
    guard_beside(path, model, "weights");
    const cJSON *outputs = cJSON_GetObjectItemCaseSensitive(model, "outputs");
    for (const cJSON *output = outputs ? outputs->child : NULL; output; output = output->next)
        guard_beside(path, output, "labels");
    cJSON_Delete(model);
    free(text);
    if (file)
        fclose(file);
}

static void guard_found(void *user, const char *path, const char *problem) {
    (void)user, (void)problem;
    guard_input(path);
}

void guard_outputs(const arguments *args) {
    check_names(args);
    inputs_may_follow = reads_standard_input(args);
    const bool several = inputs_may_follow || args->input_count > 1 || is_folder(args->inputs[0]) ||
                         has_extension(args->inputs[0], "y4m");
    if (several && args->draw && !has_extension(args->draw, "y4m"))
        add_later_targets("--draw", args->draw);
    if (several && args->picture)
        add_later_targets("--save", args->picture);
    for (int i = 0; targets && i < args->input_count; i++)
        if (is_folder(args->inputs[i]))
            walk_folder(args->inputs[i], guard_found, NULL);
        else
            guard_input(args->inputs[i]);
    if (targets)
        guard_model(args->model);
    if (inputs_may_follow)
        guard_input("/dev/stdin");
    if (args->picture)
        guard_picture(args->picture);
}

void guard_picture(const char *path) {
    struct stat facts;
    if (!stat(path, &facts) && S_ISREG(facts.st_mode) && facts.st_size && !is_own_picture(path))
        die(EXIT_USAGE, "--save would replace %s, which cinfer didn't write: choose another name, or remove it", path);
}

void guard_drawing(const char *path) {
    if (inputs_may_follow && is_foreign(path))
        die(EXIT_USAGE, "--draw would replace %s, which is no earlier drawing and may be an input: choose another name",
            path);
}
