#include "distributed/pending.h"

#include "distributed/collective.h"

#include <algorithm>

namespace npu {

Pending &Pending::all() {
    static auto *pending = new Pending();
    return *pending;
}

void Pending::add(c10::intrusive_ptr<c10d::Backend> gloo, const CollectivePointer &work) {
    std::lock_guard<std::mutex> guard(lock_);
    for (const Entry &entry : entries_)
        work->keep_order_with(*entry.work);
    entries_.push_back({std::move(gloo), work});
}

std::vector<CollectivePointer> Pending::find(Filter filter) {
    std::vector<CollectivePointer> found;
    std::lock_guard<std::mutex> guard(lock_);
    for (const Entry &entry : entries_)
        if (filter(entry))
            found.push_back(entry.work);
    return found;
}

// Their destructors join threads and may take the GIL, so they run outside the lock.
void Pending::drop(Filter filter) {
    std::list<Entry> dropped;
    std::lock_guard<std::mutex> guard(lock_);
    for (auto next = entries_.begin(); next != entries_.end();)
        if (auto entry = next++; filter(*entry))
            dropped.splice(dropped.end(), entries_, entry);
}

void Pending::drop_ended() {
    drop([](const Entry &entry) {
        return entry.work->has_ended() && (entry.is_reported || !entry.work->failure());
    });
}

void Pending::note_reported(const void *group) {
    std::lock_guard<std::mutex> guard(lock_);
    for (Entry &entry : entries_)
        entry.is_reported |= entry.work->group() == group && entry.work->failure();
}

std::exception_ptr Pending::await_device(c10::Device where) {
    auto is_there = [where](const Entry &entry) { return entry.work->where() == where; };
    std::vector<CollectivePointer> awaited = find(is_there);
    if (awaited.empty())
        return nullptr;
    // Their futures' callbacks may call more, which belong to the same work.
    while (!awaited.empty()) {
        for (const CollectivePointer &work : awaited)
            work->await();
        awaited = find([&](const Entry &entry) {
            return is_there(entry) && entry.work->was_called_back() && !entry.work->is_over();
        });
    }
    std::vector<CollectivePointer> failed = find([&](const Entry &entry) {
        return is_there(entry) && !entry.is_reported && entry.work->failure();
    });
    if (!failed.empty())
        note_reported(failed[0]->group());
    drop_ended();
    return failed.empty() ? nullptr : failed[0]->failure();
}

void Pending::close(const void *group, bool may_throw) {
    auto is_own = [group](const Entry &entry) { return entry.work->group() == group; };
    std::vector<CollectivePointer> own = find(is_own);
    for (const CollectivePointer &work : own)
        work->give_up_receiving();
    if (std::ranges::any_of(own, [](const CollectivePointer &work) {
            return !work->is_receive() && work->was_interrupted() && !work->has_ended();
        }))
        return;
    for (const CollectivePointer &work : own) {
        if (may_throw)
            work->await();
        work->join();
    }
    drop([&](const Entry &entry) { return is_own(entry) && entry.work->has_ended(); });
}

std::exception_ptr wait_for_collectives(c10::DeviceIndex index) {
    return cairn_is_forked_child() ? nullptr : Pending::all().await_device({kType, index});
}

} // namespace npu
