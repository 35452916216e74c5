#include "formats/labels.h"

#include "formats/file.h"

#include <string.h>

static cinfer_status copy_list(ci_pool *pool, const cJSON *list, ci_output *output) {
    const char **labels = ci_pool_alloc(pool, (size_t)cJSON_GetArraySize(list), sizeof *labels);
    if (!labels)
        return ci_no_memory();
    output->labels = labels;
    for (const cJSON *label = list->child; label; label = label->next) {
        if (!cJSON_IsString(label))
            return ci_fail(CINFER_ERROR_FORMAT, "label %d must be a string", output->label_count);
        labels[output->label_count] = ci_pool_strdup(pool, label->valuestring);
        if (!labels[output->label_count++])
            return ci_no_memory();
    }
    return CINFER_OK;
}

/* The length of the line with its end, which is LF, CRLF, CR or that of the text. */
static size_t line_span(const char *line) {
    const size_t length = strcspn(line, "\r\n");
    return length + (line[length] != 0) + (line[length] == '\r' && line[length + 1] == '\n');
}

static cinfer_status read_file(ci_pool *pool, const char *path, ci_output *output) {
    char *text;
    size_t size;
    CI_TRY(ci_text_read(pool, path, CI_MAX_JSON_BYTES, &text, &size));
    const char *start = text;
    CI_TRY(ci_text_trim(&start, &size));
    text += start - text;

    int count = 0, lines = 0; /* blank lines at the end are not labels */
    for (const char *line = text; *line; line += line_span(line)) {
        lines++;
        if (!strchr("\r\n", line[strspn(line, " \t")]))
            count = lines;
    }
    if (count < 1 || count > CI_MAX_JSON_VALUES)
        return ci_fail(CINFER_ERROR_FORMAT, "it has %d labels, but must have from 1 to %d", count, CI_MAX_JSON_VALUES);
    const char **labels = ci_pool_alloc(pool, (size_t)count, sizeof *labels);
    if (!labels)
        return ci_no_memory();
    for (int i = 0; i < count; i++) {
        char *line = text;
        text += line_span(line);
        size_t length = strcspn(line, "\r\n");
        while (strspn(line, " \t") < length && strchr(" \t", line[length - 1])) /* a label may be a lone space */
            length--;
        line[length] = 0;
        labels[i] = line;
    }
    output->labels = labels;
    output->label_count = count;
    return CINFER_OK;
}

cinfer_status ci_labels_parse(ci_pool *pool, const cJSON *labels, const char *model_path, ci_output *output) {
    if (cJSON_IsArray(labels) && labels->child)
        return copy_list(pool, labels, output);
    if (!model_path)
        return ci_json_fail("labels", "a list of labels in a model that has no file", labels);
    if (!cJSON_IsString(labels))
        return ci_json_fail("labels", "a list of labels, or a file's name", labels);
    const char *path = ci_path_beside(pool, model_path, labels->valuestring);
    if (!path)
        return ci_no_memory();
    const cinfer_status status = read_file(pool, path, output);
    if (status != CINFER_OK)
        ci_error_prefix("labels \"%s\"", path);
    return status;
}
