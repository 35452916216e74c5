#include "printing.h"

#include "npy.h"

#include <math.h>
#include <stdlib.h>

enum { SHOWN_VALUES = 6 };

int shown_output(const cinfer_results *results) {
    for (int i = 0; cinfer_results_output(results, i); i++)
        if (cinfer_results_task(results, i) != CINFER_TASK_NONE)
            return i;
    return 0;
}

const char *find(const item *it, int limit, const cinfer_finding *const **findings, int *count) {
    cinfer_results *results = it->answer->results;
    const cinfer_status status =
        cinfer_results_find(results, shown_output(results), it->answer->row, limit, findings, count);
    if (status == CINFER_ERROR_OVERFLOW)
        return cinfer_last_error();
    require(status);
    return NULL;
}

static char *name_of(const item *it) {
    const ticket *t = it->ticket;
    return t->row >= 0 && !t->is_lone ? formatted("%s[%lld]", t->path, (long long)t->row) : formatted("%s", t->path);
}

static void begin(const arguments *args, const item *it) {
    make_way_for_results();
    if (args->json) {
        fputs("{\"input\": ", stdout);
        put_json_string(it->ticket->path);
        if (it->ticket->row >= 0)
            printf(", \"row\": %lld", (long long)it->ticket->row);
    } else {
        char *name = name_of(it);
        put_text(stdout, name, 0);
        putchar('\n');
        free(name);
    }
}

static void put_floats(const float *values, int count) {
    for (int i = 0; i < count; i++)
        printf("%s%.*f", i ? ", " : "[", i == 4 ? 5 : 3, values[i]); /* the fifth is an angle */
    putchar(']');
}

static void box_as_json(const cinfer_finding *f) {
    fputs(", \"xyxy\": ", stdout);
    put_floats(f->box, 4);
    if (f->xywhr) {
        fputs(", \"xywhr\": ", stdout);
        put_floats(f->xywhr, 5);
    }
    for (int i = 0; i < f->keypoint_count; i++) {
        fputs(i ? ", " : ", \"keypoints\": [", stdout);
        put_floats(f->keypoints + 3 * (size_t)i, 3);
    }
    fputs(f->keypoint_count ? "]" : "", stdout);
    if (f->mask) {
        printf(", \"mask\": {\"size\": [%d, %d], \"counts\": [", f->mask->height, f->mask->width);
        for (int i = 0; i < f->mask->run_count; i++)
            printf(i ? ", %u" : "%u", f->mask->runs[i]);
        fputs("]}", stdout);
    }
}

static void finding_as_json(cinfer_task task, const cinfer_finding *f) {
    printf("{\"index\": %d, \"label\": ", f->index);
    put_json_string(f->label);
    if (task == CINFER_TASK_SEGMENT) {
        printf(", \"pixels\": %lld}", (long long)f->pixels);
        return;
    }
    fputs(", \"score\": ", stdout);
    put_json_number(f->score, 8);
    if (task == CINFER_TASK_DETECT)
        box_as_json(f);
    putchar('}');
}

static void finding_as_text(cinfer_task task, const cinfer_finding *f, bool as_share) {
    printf(as_share ? "  %6.2f%%  " : "  %9.4g  ", as_share ? 100 * f->score : f->score);
    if (f->label)
        put_text(stdout, f->label, 0);
    printf(f->label ? " (%d)" : "class %d", f->index);
    if (task == CINFER_TASK_DETECT)
        printf(" at [%.0f, %.0f, %.0f, %.0f]", f->box[0], f->box[1], f->box[2], f->box[3]);
    if (f->xywhr)
        printf(", %.0fx%.0f turned by %.0f degrees", f->xywhr[2], f->xywhr[3], f->xywhr[4] * 180 / M_PI);
    if (f->pixels)
        printf(", %lld pixels", (long long)f->pixels);
    putchar('\n');
}

void print_findings(const arguments *args, const item *it, const cinfer_finding *const *findings, int count) {
    static const char *const keys[] = {
        [CINFER_TASK_CLASSIFY] = "top", [CINFER_TASK_DETECT] = "boxes", [CINFER_TASK_SEGMENT] = "classes"};
    const cinfer_task task = cinfer_results_task(it->answer->results, shown_output(it->answer->results));
    begin(args, it);
    if (args->json) {
        printf(", \"%s\": [", keys[task]);
        for (int i = 0; i < count; i++) {
            fputs(i ? ", " : "", stdout);
            finding_as_json(task, findings[i]);
        }
        puts("]}");
        return;
    }
    for (int i = 0; i < count; i++)
        finding_as_text(task, findings[i], findings[0]->score <= 1 && findings[count - 1]->score >= 0);
    if (!count)
        puts("  nothing found");
}

static void print_element(const cinfer_tensor *tensor, int64_t at) {
    if (tensor->dtype == CINFER_FLOAT32)
        printf(" %.6g", ((const float *)tensor->data)[at]);
    else if (tensor->dtype == CINFER_INT64)
        printf(" %lld", (long long)((const int64_t *)tensor->data)[at]);
    else
        printf(" %d", tensor->dtype == CINFER_INT32 ? ((const int32_t *)tensor->data)[at]
                                                    : ((const uint8_t *)tensor->data)[at]);
}

void print_tensor(const arguments *args, const item *it) {
    const cinfer_tensor *tensor = cinfer_results_own_output(it->answer->results, shown_output(it->answer->results));
    const int batched = tensor->rank && tensor->shape[0] == it->answer->row_count;
    const int64_t count = elements_of(tensor->shape + batched, tensor->rank - batched);
    begin(args, it);
    fputs(args->json ? ", \"shape\": " : "  ", stdout);
    put_shape(stdout, tensor->shape + batched, tensor->rank - batched);
    for (int i = 0; !args->json && i < count && i < SHOWN_VALUES; i++)
        print_element(tensor, (int64_t)batched * it->answer->row * count + i);
    puts(args->json                    ? "}"
         : count <= SHOWN_VALUES       ? ""
         : args->save || args->picture ? " ..."
                                       : " ... (--save writes them all)");
}

void print_failure(const arguments *args, const item *it, const char *error) {
    if (args->json) {
        begin(args, it);
        fputs(", \"error\": ", stdout);
        put_json_string(error);
        puts("}");
    }
    fflush(stdout);
    char *name = name_of(it);
    say("%s: %s", name, error);
    free(name);
}
