#include "listing.h"

#include "guard.h"
#include "npy_file.h"
#include "y4m.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

const char *open_regular(const char *path, int *file, size_t *size) {
    struct stat facts;
    *size = 0;
    *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*file < 0)
        return strerror(errno);
    if (fstat(*file, &facts) || !S_ISREG(facts.st_mode)) {
        close(*file);
        return "not a regular file";
    }
    *size = (size_t)facts.st_size;
    return NULL;
}

const char *read_at(int file, size_t offset, size_t size, void *to) {
    for (size_t done = 0; done < size;) {
        const ssize_t got = pread(file, (char *)to + done, size - done, (off_t)(offset + done));
        if (got <= 0)
            return got ? strerror(errno) : "it shrank while it was read";
        done += (size_t)got;
    }
    return NULL;
}

bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot + 1, extension) == 0;
}

static void add_failure(job *j, const char *path, const char *problem) {
    job_add_failure(j, new_ticket(path, -1, 0), problem);
}

/* ---------------------------------------------------------------- folders */

char *join_path(const char *folder, const char *name) {
    return formatted("%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", name);
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

/* The command never sets a locale, so alphasort compares bytes. */
int read_folder(const char *path, struct dirent ***entries) { return scandir(path, entries, is_visible, alphasort); }

bool is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool has_image_extension(const char *path) {
    static const char *const extensions[] = {"jpg", "jpeg", "png",  "webp", "bmp",  "gif", "pgm",
                                             "ppm", "pnm",  "heic", "heif", "avif", "tif", "tiff"};
    for (size_t i = 0; i < sizeof extensions / sizeof *extensions; i++)
        if (has_extension(path, extensions[i]))
            return true;
    return false;
}

/* A file that is named like an image counts even if it is none, so that a damaged one is reported. */
static bool is_image(const char *path) {
    if (has_image_extension(path))
        return true;
    int file;
    size_t size;
    if (open_regular(path, &file, &size))
        return false;
    char start[32];
    const ssize_t got = read(file, start, sizeof start);
    close(file);
    return got > 0 && cinfer_image_format(start, (size_t)got);
}

/* The folders on the way down, so that a link back to one is not followed. */
typedef struct ancestor {
    const struct ancestor *parent;
    struct stat facts;
} ancestor;

static int64_t walk(const char *path, visitor visit, void *user, const ancestor *parent) {
    ancestor self = {parent};
    struct dirent **entries;
    const bool found = stat(path, &self.facts) == 0;
    for (const ancestor *a = parent; found && a; a = a->parent)
        if (a->facts.st_dev == self.facts.st_dev && a->facts.st_ino == self.facts.st_ino)
            return 0;
    const int count = read_folder(path, &entries);
    if (count < 0) {
        visit(user, path, strerror(errno));
        return 1;
    }
    int64_t added = 0;
    for (int i = 0; i < count; i++) {
        char *child = join_path(path, entries[i]->d_name);
        if (entries[i]->d_type != DT_REG && is_folder(child)) {
            added += walk(child, visit, user, &self);
        } else if (is_image(child)) {
            visit(user, child, NULL);
            added++;
        }
        free(child);
        free(entries[i]);
    }
    free((void *)entries);
    return added;
}

int64_t walk_folder(const char *path, visitor visit, void *user) { return walk(path, visit, user, NULL); }

typedef struct {
    job *j;
    int label;
} destination;

static void add_found(void *user, const char *path, const char *problem) {
    const destination *to = user;
    guard_input(path);
    if (problem)
        add_failure(to->j, path, problem);
    else
        job_add_file(to->j, new_ticket(path, -1, to->label));
}

int64_t list_folder(job *j, const char *path, int label) {
    return walk_folder(path, add_found, &(destination){j, label});
}

/* ---------------------------------------------------------------- tensors */

/* Gives a lone input its batch axis, and returns NULL or why the model can't take the rows. */
static char *fit_rows(const cinfer_model *model, npy_array *tensor) {
    int64_t wanted[CINFER_MAX_RANK];
    const int rank = cinfer_model_input_shape(model, 0, wanted);
    bool fits = rank > 0 && (tensor->rank == rank || tensor->rank == rank - 1);
    for (int axis = 1; fits && axis < rank; axis++)
        fits = wanted[axis] < 0 || wanted[axis] == tensor->shape[axis - (rank - tensor->rank)];
    if (fits && tensor->rank < rank) {
        memmove(tensor->shape + 1, tensor->shape, (size_t)tensor->rank++ * sizeof *tensor->shape);
        tensor->shape[0] = 1;
    }
    if (fits)
        return NULL;
    char *text;
    size_t size;
    FILE *message = allocated(open_memstream(&text, &size));
    fputs("its shape is ", message);
    put_shape(message, tensor->shape, tensor->rank);
    fprintf(message, ", but the model's input \"%s\" is ", cinfer_model_input_name(model, 0));
    put_shape(message, wanted, rank);
    fputs(", where -1 is any size", message);
    fclose(message);
    return allocated(text);
}

static void list_tensor(job *j, const cinfer_model *model, const char *path) {
    npy_file file;
    const char *problem = npy_open(path, &file);
    if (problem) {
        add_failure(j, path, problem);
        return;
    }
    file.array.read_as = cinfer_model_input_dtype(model, 0);
    char *misfit = fit_rows(model, &file.array);
    if (misfit)
        add_failure(j, path, misfit);
    else
        job_expect(j, file.array.shape[0]);
    shared_npy *rows = npy_share(file);
    for (int64_t row = 0; !misfit && row < file.array.shape[0]; row++) {
        job_wait_for_room(j);
        job_add_row(j, new_ticket(path, row, 0), rows);
    }
    free(misfit);
    npy_release(rows);
}

/* ---------------------------------------------------------------- video */

/* `header` is the stream's first line. */
static void list_video(job *j, const arguments *args, const char *path, FILE *stream, const char *header) {
    cinfer_frame frame;
    const char *problem = y4m_start(header, args->yuv && strcmp(args->yuv, "bt709") == 0, &frame);
    int64_t row = 0;
    for (void *pixels; !problem; row++) {
        job_wait_for_room(j);
        problem = y4m_read(stream, &frame, &pixels);
        if (!pixels)
            break;
        ticket *t = new_ticket(path, row, 0);
        frame.planes[0] = t->held = pixels;
        job_add_frame(j, t, &frame);
    }
    if (problem || !row)
        job_add_failure(j, new_ticket(path, row ? row : -1, 0), problem ? problem : "the video has no frames");
}

static void list_video_file(job *j, const arguments *args, const char *path) {
    char header[Y4M_LINE_BYTES];
    FILE *stream = fopen(path, "rbe");
    if (!stream) {
        add_failure(j, path, strerror(errno));
        return;
    }
    list_video(j, args, path, stream, fgets(header, sizeof header, stream) ? header : "");
    fclose(stream);
}

/* ---------------------------------------------------------------- arguments */

static void list_path(job *j, const arguments *args, const cinfer_model *model, const char *path) {
    struct stat facts;
    const bool found = stat(path, &facts) == 0;
    guard_input(path);
    if (found && S_ISDIR(facts.st_mode)) {
        if (!list_folder(j, path, 0))
            add_failure(j, path, "the folder holds no images");
    } else if (found && !S_ISREG(facts.st_mode)) {
        add_failure(j, path, "not a regular file");
    } else if (has_extension(path, "npy")) {
        list_tensor(j, model, path);
    } else if (has_extension(path, "y4m")) {
        list_video_file(j, args, path);
    } else {
        job_add_file(j, new_ticket(path, -1, 0));
    }
}

static void list_standard_input(job *j, const arguments *args, const cinfer_model *model) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    char *line = NULL;
    size_t room = 0;
    for (ssize_t length; (length = getline(&line, &room, stdin)) > 0;) {
        if (strncmp(line, Y4M_MAGIC, strlen(Y4M_MAGIC)) == 0) {
            list_video(j, args, "-", stdin, line);
            break;
        }
        if (strlen(line) != (size_t)length) {
            add_failure(j, "-",
                        "standard input must be a Y4M video, or text with one path on each line, but has a zero byte");
            break;
        }
        while (length && (line[length - 1] == '\n' || line[length - 1] == '\r'))
            line[--length] = '\0';
        const char *path = line + (strncmp(line, byte_order_mark, 3) ? 0 : 3);
        if (*path)
            list_path(j, args, model, path);
    }
    if (ferror(stdin))
        add_failure(j, "-", strerror(errno));
    free(line);
}

void list_argument(job *j, const arguments *args, const cinfer_model *model, const char *path) {
    if (strcmp(path, "-") == 0)
        list_standard_input(j, args, model);
    else
        list_path(j, args, model, path);
}
