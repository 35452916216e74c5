#include "classes.h"

#include "console.h"

#include <cJSON.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { UNMATCHED = -1, AMBIGUOUS = -2, SYNSET_LENGTH = 9 };

/* A WordNet id such as n01440764, alone or before a space. */
static bool starts_with_synset(const char *text) {
    return text[0] == 'n' && strspn(text + 1, "0123456789") == SYNSET_LENGTH - 1 &&
           (!text[SYNSET_LENGTH] || text[SYNSET_LENGTH] == ' ');
}

/* Case and punctuation don't count: a folder can't be called "T-shirt/top". */
static bool alike(const char *folder, const char *label, size_t length) {
    for (size_t i = 0; i < length; i++) {
        const int a = (unsigned char)folder[i], b = (unsigned char)label[i];
        const bool separators = (ispunct(a) || a == ' ') && (ispunct(b) || b == ' ');
        if (tolower(a) != tolower(b) && !separators)
            return false;
    }
    return !folder[length];
}

/* From the best match down: 3 for the very label or its synset, 2 for the like, 1 for its part before a comma. */
static int closeness(const char *folder, const char *label, const char *synset) {
    if (strcmp(folder, label) == 0 || (synset && strcmp(folder, synset) == 0))
        return 3;
    if (starts_with_synset(label) && alike(folder, label, SYNSET_LENGTH))
        return 3;
    if (starts_with_synset(label) && label[SYNSET_LENGTH])
        label += SYNSET_LENGTH + 1;
    return alike(folder, label, strlen(label)) ? 2 : alike(folder, label, strcspn(label, ","));
}

/* Of equally good labels, one at the folder's own sorted position wins. */
static int class_of(const cinfer_model *model, int output, const cJSON *synsets, const char *folder, int position) {
    int best = UNMATCHED, best_closeness = 0;
    const cJSON *synset = synsets ? synsets->child : NULL;
    for (int c = 0; c < cinfer_model_label_count(model, output); c++, synset = synset ? synset->next : NULL) {
        const int close = closeness(folder, cinfer_model_label(model, output, c), cJSON_GetStringValue(synset));
        if (close > best_closeness || (close && close == best_closeness && c == position))
            best = c, best_closeness = close;
        else if (close && close == best_closeness && best != position)
            best = AMBIGUOUS;
    }
    return best;
}

bool match_folders(const cinfer_model *model, int output, struct dirent *const *folders, int count, int *classes) {
    const int labels = cinfer_model_label_count(model, output);
    cJSON *metadata = cJSON_Parse(cinfer_model_metadata(model));
    const cJSON *synsets = cJSON_GetObjectItemCaseSensitive(metadata, "synsets");
    int unnamed = -1;
    bool order_agrees = true;
    for (int i = 0; i < count; i++) {
        classes[i] = class_of(model, output, synsets, folders[i]->d_name, count == labels ? i : INT32_MAX);
        if (classes[i] < 0 && unnamed < 0)
            unnamed = i;
        order_agrees &= classes[i] == i || classes[i] == UNMATCHED;
    }
    cJSON_Delete(metadata);
    if (unnamed < 0)
        return true;

    const char *name = folders[unnamed]->d_name;
    if (!order_agrees || (labels && count > labels) || (labels && count < labels && starts_with_synset(name)))
        die(EXIT_FAILED,
            "folder \"%s\" matches %s of the model's %d labels, and sorted order doesn't fit the %d folders", name,
            classes[unnamed] == AMBIGUOUS ? "several" : "none", labels, count);
    for (int i = 0; i < count; i++)
        classes[i] = i;
    return false;
}
