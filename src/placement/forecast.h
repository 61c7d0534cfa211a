/* A task's forecast keeps its buffers' parts from ending before it has run, and tells the pager
 * which it will visit. The visits are only advice: they guide eviction and prefetch. */
#ifndef CAIRN_PLACEMENT_FORECAST_H
#define CAIRN_PLACEMENT_FORECAST_H

#include "placement/needs.h"

typedef struct cairn_forecast cairn_forecast;

/* Its task comes after that of every earlier forecast. */
cairn_status cairn_forecast_begin(cairn_forecast **out);
uint64_t cairn_forecast_task(const cairn_forecast *forecast);

cairn_status cairn_forecast_keep(cairn_forecast *forecast, const cairn_buffer *buffer);

/* Adds the next piece of the task. It counts from when the forecast is published, which is once. */
cairn_status cairn_forecast_add(cairn_forecast *forecast, const cairn_needs *needs);
void cairn_forecast_publish(cairn_forecast *forecast);

/* The next piece has started. */
void cairn_forecast_pass(cairn_forecast *forecast);

/* Accepts NULL. */
void cairn_forecast_end(cairn_forecast *forecast);

#endif
