/* From paths to the pipeline's inputs. */
#pragma once

#include "job.h"

#include <dirent.h>

/* These two give NULL, or what is wrong with the file. A pipe or a device, which could block for ever, is refused. */
const char *open_regular(const char *path, int *file, size_t *size);
const char *read_at(int file, size_t offset, size_t size, void *to);

char *join_path(const char *folder, const char *name);
/* scandir without hidden entries, in the order of their bytes. */
int read_folder(const char *path, struct dirent ***entries);
bool is_folder(const char *path);
bool has_extension(const char *path, const char *extension);
bool has_image_extension(const char *path);

/* Visits the images in and below a folder, and with a problem each folder that can't be read. Returns how many. */
typedef void (*visitor)(void *user, const char *path, const char *problem);
int64_t walk_folder(const char *path, visitor visit, void *user);

/* Adds the images in and below a folder, and returns how many entries that made. */
int64_t list_folder(job *j, const char *path, int label);
/* Adds an image, a folder, a tensor or a video, or with "-" what standard input holds or names. */
void list_argument(job *j, const arguments *args, const cinfer_model *model, const char *path);
