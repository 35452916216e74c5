/* The layer contract, second half: an implementation is one way to run a layer, alone or fused with its neighbours. */
#pragma once

#include "core/context.h"
#include "core/layer.h"

CI_C_BEGIN

#define CI_MAX_FUSED 32
#define CI_MAX_WORK 12
#define CI_LAUNCH_COST 1.8 /* microseconds */
#define CI_FUSION_REACH 64 /* covered nodes lie fewer places than this from step->node */

/* One way in which an implementation runs its nodes. The implementation keeps the named fields in its state. */
typedef struct {
    int number;    /* among its offers for the node */
    char name[40]; /* those fields as text, such as "128x64 split 4" */
    /* Launch settings. They follow from the amount of work and never from a time, so what is tuned is what runs. */
    bool overlaps;       /* its kernels are short, and share multiprocessors with their neighbours */
    bool releases_early; /* a persistent kernel lets the next one start ahead */
} ci_variant;

/* One implementation covering one node or several. Each covered node that a node outside the step reads is one of
 * its outputs, and the step must write it. Outputs never share storage with inputs. On a GPU a product may also
 * write the padding that fills its channels up to 16 bytes: a concat copies any other input that lies there later. */
typedef struct ci_step {
    const struct ci_impl *impl;
    ci_context *context;
    ci_node *node; /* the one that the implementation was asked about */
    ci_node *nodes[CI_MAX_FUSED];
    int node_count;
    ci_variant variant;
    double cost;              /* microseconds, estimated or measured */
    double work[CI_MAX_WORK]; /* what a fitted estimate was made from; the tuning cache keeps it for the next fit */

    void *state; /* impl->state_size bytes, zeroed before `propose` and copied with each offer */
    size_t scratch_bytes;
    void *scratch;     /* valid from `prepare` on; its contents don't last between runs */
    bool uncapturable; /* `run` must be called for every run */
    /* Optional: an output of which it writes only the elements that are read. All of them reach its other outputs. */
    const ci_node *partly_written;
    /* Optional: a step that writes a norm's input can leave the moments of its rows in the scratch of the next one,
     * which covers that norm. An offer that needs them is taken only behind one that gives them, and its scratch then
     * has that one's `moment_bytes`. */
    const ci_node *gives_moments, *needs_moments; /* the norm */
    size_t moment_bytes;
    void *moments; /* where to leave them, from `prepare` on; NULL if no step needs them */
    int position;  /* in the chain, from `prepare` on */

    /* The framework's. */
    const struct ci_step *next; /* in the chain, or NULL */
    struct ci_step *giver;      /* of the moments that it needs */
    struct ci_offers *offers;
    struct ci_hold *holds;
    void *graph_node, *graph_to_update;
    bool updated;
    bool is_estimated_best; /* while tuning: the estimates alone would have chosen it */
} ci_step;

typedef struct ci_impl {
    const char *name;
    ci_backend backend;
    size_t state_size;
    /* Looks at step->node, may cover neighbours, and calls ci_offer for each variant that can run the result. It
     * offers nothing where it can't serve, and may say why with ci_decline. NULL offers the node alone, at the cost
     * of its memory traffic. */
    void (*propose)(ci_step *step);
    /* Optional: packs weights and fixes launch arguments. It is called again, after `release`, if tensors move. */
    cinfer_status (*prepare)(ci_step *step);
    /* On a GPU it only enqueues on step->context->stream: it allocates and waits for nothing. Only a step's
     * first kernel may touch a port, whose `data` it reads here. */
    cinfer_status (*run)(ci_step *step);
    /* Optional: undoes `prepare`, a failed one too. */
    void (*release)(ci_step *step);
} ci_impl;

/* ---------------------------------------------------------------- for `propose` */

/* Adds a node, or a view between two covered nodes, to the step. False if that would override the user's backend or
 * precision for it, or if fusion is off. Setting step->node_count back uncovers the latest nodes. */
bool ci_cover(ci_step *step, ci_node *node);
bool ci_covers(const ci_step *step, const ci_node *node);
/* Has an earlier node with arithmetic, such as a convolution, offered to compute this one as well? */
bool ci_is_absorbed(const ci_step *step, const ci_node *node);
/* Has an earlier node offered to give this norm's moments? */
bool ci_has_moments(const ci_step *step, const ci_node *norm);
/* The one node that reads this one, or NULL if there are more. */
ci_node *ci_sole_reader(const ci_node *node);
/* Is it a layer of the type with this name? */
bool ci_node_is(const ci_node *node, const char *type);

/* Offers the step as it stands. Several offers for the same nodes need names that tell them apart. */
void ci_offer(const ci_step *step, double cost);
void ci_offer_variant(const ci_step *step, double cost, const char *name_format, ...) CI_PRINTF(3);
void ci_decline(const ci_step *step, const char *reason);

/* The node's precision, or CI_INT8 or CI_FP8 if it multiplies a quantised input. */
ci_precision ci_arithmetic_of(const ci_node *node);
/* Bytes that the step must read and write, and its arithmetic. */
double ci_step_bytes(const ci_step *step);
double ci_step_flops(const ci_step *step);
/* A cost: the launch, and the larger of memory and arithmetic time for a kernel that reaches these shares of the
 * device's peaks. The arithmetic peak is that of the step's precision, on tensor cores where they serve it. */
double ci_roofline(const ci_step *step, double memory_share, double arithmetic_share);
/* The same for a kernel that multiplies in fp32 on a GPU's plain cores. */
double ci_plain_roofline(const ci_step *step, double memory_share, double arithmetic_share);

/* Is this covered node read from outside the step? */
bool ci_step_writes(const ci_step *step, const ci_node *node);

/* Calls `visit` on each node that the step reads from outside, and then on each that it writes. */
void ci_step_visit(const ci_step *step, void (*visit)(void *argument, ci_node *node), void *argument);
bool ci_step_touches_port(const ci_step *step);

/* ---------------------------------------------------------------- for `prepare` */

/* Hashes what a node's constants can depend on: its type, attributes and element type, and its own and its constant
 * inputs' weights. So layers that share weights share their packed forms too. A NULL node changes nothing. */
uint64_t ci_hash_node(uint64_t hash, const ci_node *node);

/* Read-only memory on the step's device, aligned to 256 bytes and shared by all plans and clones of the net. The
 * first request with this hash of its sources and this tag calls `fill` on zeroed host memory. The step holds it until
 * it is freed. */
typedef cinfer_status (*ci_fill)(const void *argument, void *memory);
cinfer_status ci_constant_from(ci_step *step, uint64_t sources, const char *tag, size_t bytes, ci_fill fill,
                               const void *argument, const void **memory);
/* The same for a constant that comes from one node. */
cinfer_status ci_constant(ci_step *step, const ci_node *node, const char *tag, size_t bytes, ci_fill fill,
                          const void *argument, const void **memory);
/* node->weights[slot] as such a constant of floats; NULL for an absent weight. */
cinfer_status ci_constant_floats(ci_step *step, const ci_node *node, int slot, const float **floats);

/* For `run`: the next large constant that one of the following steps will read, for prefetching. Gives 0 bytes if none
 * is near. */
size_t ci_upcoming_constant(const ci_step *step, const void **memory);

CI_C_END
