#include "console.h"

#include "output_file.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* ---------------------------------------------------------------- users' text */

/* The code point at `text`, or -1 for one invalid byte. */
static int32_t next_character(const char *text, int *length) {
    static const int32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *length = 1;
    if (bytes[0] < 0x80)
        return bytes[0];
    if (bytes[0] < 0xC0 || bytes[0] > 0xF4)
        return -1;
    const int count = bytes[0] < 0xE0 ? 2 : bytes[0] < 0xF0 ? 3 : 4;
    int32_t code = bytes[0] & (0x7F >> count);
    for (int i = 1; i < count; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return -1;
        code = code << 6 | (bytes[i] & 0x3F);
    }
    if (code < least[count] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
        return -1;
    *length = count;
    return code;
}

/* Control codes, and the marks that break a line or reverse its direction. */
static bool is_control(int32_t code) {
    return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

void put_text(FILE *stream, const char *text, int columns) {
    for (int length; *text; text += length) {
        if (is_control(next_character(text, &length))) {
            for (int i = 0; i < length; i++)
                columns -= fprintf(stream, "\\x%02x", (unsigned char)text[i]);
        } else {
            fwrite(text, 1, (size_t)length, stream);
            columns--;
        }
    }
    if (columns > 0)
        fprintf(stream, "%*s", columns, "");
}

void put_json_string(const char *text) {
    if (!text) {
        fputs("null", stdout);
        return;
    }
    flockfile(stdout);
    putchar_unlocked('"');
    for (int length; *text; text += length) {
        const int32_t code = next_character(text, &length);
        if (code == '"' || code == '\\')
            putchar_unlocked('\\');
        if (is_control(code))
            printf("\\u%04x", code < 0 ? 0xFFFD : (unsigned)code);
        else
            fwrite_unlocked(text, 1, (size_t)length, stdout);
    }
    putchar_unlocked('"');
    funlockfile(stdout);
}

void put_json_number(double number, int digits) {
    if (isfinite(number))
        printf("%.*g", digits, number);
    else
        fputs("null", stdout);
}

void put_shape(FILE *stream, const int64_t *shape, int rank) {
    fputc('[', stream);
    for (int axis = 0; axis < rank; axis++)
        fprintf(stream, "%s%lld", axis ? ", " : "", (long long)shape[axis]);
    fputc(']', stream);
}

/* ---------------------------------------------------------------- messages */

static void say_list(const char *format, va_list arguments) {
    char text[8192];
    vsnprintf(text, sizeof text, format, arguments);
    hide_progress();
    flockfile(stderr);
    fputs("infer: ", stderr);
    put_text(stderr, text, 0);
    fputc('\n', stderr);
    fflush(stderr);
    funlockfile(stderr);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
}

void die(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    leave(status);
}

void require(cinfer_status status) {
    if (status != CINFER_OK)
        die(EXIT_FAILED, "%s", cinfer_last_error());
}

void *allocated(void *memory) {
    if (!memory)
        die(EXIT_FAILED, "out of host memory");
    return memory;
}

char *formatted(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return allocated(length < 0 ? NULL : text);
}

/* ---------------------------------------------------------------- progress */

static atomic_bool bar_is_shown;

void show_progress(int64_t done, int64_t total, bool total_is_final) {
    static const char full[] = "########################";
    static double started, drawn;
    static bool on_terminal;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    const double now = (double)clock.tv_sec + 1e-9 * (double)clock.tv_nsec;
    if (!started) {
        started = drawn = now;
        on_terminal = isatty(STDERR_FILENO);
    }
    if (!on_terminal || total < 2 || now - started < 0.2 || (bar_is_shown && now - drawn < 0.1))
        return;
    drawn = now;
    const int width = sizeof full - 1;
    const double rate = (double)done / (now - started);
    fprintf(stderr, "\r[%-*.*s] %lld/%lld%s  %.*f images/s", width, (int)(done * width / total), full, (long long)done,
            (long long)total, total_is_final ? "" : "+", rate < 100, rate);
    if (done && total_is_final) {
        const long long left = llround((double)(total - done) / rate);
        fprintf(stderr, "  %lld:%02lld left", left / 60, left % 60);
    }
    fputs("\033[K", stderr);
    fflush(stderr);
    bar_is_shown = true;
}

void hide_progress(void) {
    if (atomic_exchange(&bar_is_shown, false)) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
}

void make_way_for_results(void) {
    static int shares_terminal = -1;
    if (shares_terminal < 0)
        shares_terminal = isatty(STDOUT_FILENO);
    if (shares_terminal)
        hide_progress();
}

/* ---------------------------------------------------------------- ending */

static atomic_int caught;

static void on_signal(int number) {
    /* A second one does not wait for a blocked write. */
    if (atomic_exchange(&caught, number) && number != SIGPIPE) {
        remove_unfinished_files();
        signal(number, SIG_DFL);
        raise(number);
    }
}

void catch_signals(void) {
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    const struct sigaction catch = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction before;
        sigaction(numbers[i], NULL, &before);
        if (before.sa_handler != SIG_IGN || numbers[i] == SIGPIPE) /* nohup's choice stands */
            sigaction(numbers[i], &catch, NULL);
    }
    signal(SIGXFSZ, SIG_IGN); /* the write then fails, and says so */
}

void stop_if_asked(void) {
    if (caught || ferror(stdout))
        leave(EXIT_FAILED);
}

void leave(int status) {
    const int earlier_error = errno;
    remove_unfinished_files();
    hide_progress();
    const bool failed_earlier = ferror(stdout), failed = fflush(stdout) || failed_earlier;
    if (caught) { /* so that a shell sees why */
        signal(caught, SIG_DFL);
        raise(caught);
    }
    if (failed)
        say("standard output: %s", strerror(failed_earlier ? earlier_error : errno));
    _exit(failed ? EXIT_FAILED : status);
}
