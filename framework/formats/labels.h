/* An output's "labels": a list, or the name of a text file with one label on each line. */
#pragma once

#include "formats/json.h"

/* A file's name is relative to `model_path`, which is NULL for a model that has no file. */
cinfer_status ci_labels_parse(ci_pool *pool, const cJSON *labels, const char *model_path, ci_output *output);
