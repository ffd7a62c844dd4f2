#include "broker/proxy/filter.h"

static_assert(METHOD_COUNT <= 64, "a filter's method masks have one bit for each method");

struct filter_chain filter_chain;

void filter_chain_init(struct filter *const *filters) {
        filter_chain = (struct filter_chain){ .filters = filters };
        for (struct filter *filter; (filter = *filters); filters++) {
                filter->lease_state_offset = filter_chain.lease_state_size;
                filter->session_state_offset = filter_chain.session_state_size;
                filter_chain.lease_state_size += roundup(filter->lease_state_size, alignof(max_align_t));
                filter_chain.session_state_size += roundup(filter->session_state_size, alignof(max_align_t));
        }
}
