/* A list of tiles both tells the pager what to prefetch, and is run. */
#ifndef CAIRN_TILER_TILES_H
#define CAIRN_TILER_TILES_H

#include "base/list.h"
#include "memory/allocator.h"
#include "memory/pager/access_plan.h"
#include "tiler/slicer.h"

typedef enum cairn_tile_kind {
    CAIRN_TILE_WHOLE, /* the jobs as they are */
    CAIRN_TILE_SLICE,
    CAIRN_TILE_SPLIT, /* a range of a region's reduced axes; its other ranges are beside it */
    /* An op with groups, which is cut only when it runs. Its parts are the bounds'. */
    CAIRN_TILE_GROUPS,
    /* An op that runs in steps. Its parts are those that planning them reads. */
    CAIRN_TILE_STEPS,
    /* Only a staged launch has the rest. */
    CAIRN_TILE_CHECK, /* a slice whose indices are checked, and nothing more */
    CAIRN_TILE_COPY,  /* a slice of a copy, which takes turns with other copies' slices */
    CAIRN_TILE_MERGE, /* of sorted runs; its parts are found only as it runs */
    CAIRN_TILE_FREE   /* ends a temporary, and has no jobs */
} cairn_tile_kind;

typedef struct cairn_tile {
    cairn_job *jobs;
    int job_count;
    cairn_job *staged_for; /* the launch's own job, if these are the list's; or else NULL */
    cairn_tile_kind kind;
    cairn_region region;
    cairn_split_range range;
    struct cairn_merge *merge;
    int temporary;                /* to free, by its place in the list */
    const cairn_tensor *replaces; /* NULL, or a view whose bytes this and later copies all write */
    bool has_windows;           /* it fetches the pages of its indirect operand as it finds them */
    bool writes;                /* some output, and not just partial results */
    size_t workspace, partials; /* bytes; a split's workspace lies after its partial results */
    cairn_working_set parts;    /* that it touches, less those of its windows */
} cairn_tile;

/* Zero is its initial state. It holds for as long as its launches' jobs keep their addresses. */
typedef struct cairn_tile_list {
    cairn_pool *scratch; /* of the queue that will run it; with none, nothing is staged */
    cairn_tile *tiles;
    int count, capacity;
    int64_t most_pages;     /* that any one tile needs */
    cairn_list blocks;      /* from malloc: the jobs and programs of staged launches */
    cairn_list temporaries; /* their buffers, each NULL once it is freed */
} cairn_tile_list;

/* Takes over the tile's parts. It needs `pages` at once. */
cairn_status cairn_tile_list_add(cairn_tile_list *list, cairn_tile *tile, int64_t pages);

/* Takes back all that was added since `earlier` was copied from the list. */
void cairn_tile_list_rewind(cairn_tile_list *list, const cairn_tile_list *earlier);

void cairn_tile_list_clear(cairn_tile_list *list);

cairn_status cairn_publish_tiles(const cairn_tile_list *list, cairn_access_plan *plan);

/* Paged memory for the tiler's own use, which ends with cairn_buffer_free. NULL for no bytes. */
cairn_status cairn_allocate_paged(cairn_pool *scratch, size_t size, cairn_buffer **out);

#endif
