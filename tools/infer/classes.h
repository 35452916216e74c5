/* Which class each of a data set's folders stands for. */
#pragma once

#include <cinfer.h>
#include <dirent.h>
#include <stdbool.h>

/* Fills in classes[i] for folders[i], which are sorted. Returns true if their names decided, and false if their order
 * did. It ends the command where a guess could be wrong unseen. */
bool match_folders(const cinfer_model *model, int output, struct dirent *const *folders, int count, int *classes);
