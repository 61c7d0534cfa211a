/* Builds and starts only while the public headers and the shared library still have all that a
 * release had. CAIRN_PINNED names the release's list. */
#include <stddef.h>

#include "cairn/cairn.h"

#define SAME(a, b) __builtin_types_compatible_p(__typeof__(a), b)

/* NOLINTBEGIN(bugprone-macro-parentheses): these arguments are types and declarators. */
#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed");
#define STRUCT(name, size) _Static_assert(sizeof(name) == (size), #name " has changed its size");
#define FIELD(owner, name, type, offset)                                                           \
    _Static_assert(offsetof(owner, name) == (offset) && SAME(((owner *)0)->name, type),            \
                   #owner "." #name " has changed");
#define CALLBACK(name, result, parameters)                                                         \
    _Static_assert(SAME(name, result(*) parameters), #name " has changed");
#define FUNCTION(name, result, parameters)                                                         \
    _Static_assert(SAME(name, result parameters), #name " has changed");                           \
    __attribute__((used)) static __typeof__(name) *const pinned_##name = name;
/* NOLINTEND(bugprone-macro-parentheses) */

#include CAIRN_PINNED

int main(void) {
    return cairn_version() == NULL;
}
