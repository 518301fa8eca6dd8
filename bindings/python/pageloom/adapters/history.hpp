// One device's history for torch.cuda.memory._record_memory_history, and the segments of its snapshots.

#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "common.hpp"
#include "release.hpp"
#include "segments.hpp"

namespace pageloom {

class History {
  public:
    using TraceEntry = c10::CachingDeviceAllocator::TraceEntry;
    using AnnotationEntry = c10::CachingDeviceAllocator::AnnotationEntry;
    using RecordContext = c10::CachingDeviceAllocator::RecordContext;
    using SegmentInfo = c10::CachingDeviceAllocator::SegmentInfo;

    struct Settings {
        bool is_enabled = false;
        c10::CachingDeviceAllocator::CreateContextFn gather = nullptr;
        size_t max_entries = 1;
        RecordContext when = RecordContext::NEVER;
    };

    // Attached to each entry that this thread records, on any device.
    static inline thread_local std::string user_metadata;
    static inline thread_local std::vector<std::string> compile_contexts;

    // Returns the device's current segments.
    using Look = std::function<std::vector<Segment>()>;

    // The blocks in `extents` are live already, and their frees are recorded too.
    void configure(Settings settings, bool clear, const std::vector<std::string> &skipped,
                   int device, const std::vector<Extent> &extents, const Look &look) {
        std::unordered_set<TraceEntry::Action> actions;
        for (const std::string &name : skipped) {
            actions.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
        }
        const std::lock_guard looking(look_mutex_);
        Segments now(look());
        const std::lock_guard lock(mutex_);
        if (clear || !settings_.is_enabled) {
            segments_ = std::move(now);
        }
        settings_ = settings;
        skipped_ = std::move(actions);
        if (clear || !settings.is_enabled) {
            entries_.clear();
            annotations_.clear();
        }
        if (!settings.is_enabled) {
            live_.clear();
            return;
        }
        for (const Extent &extent : extents) {
            for (const pageloom_block &block : extent.blocks) {
                live_.emplace(block.ptr, entry(block.ptr, block.size, device, extent.stream, {}));
            }
        }
    }

    void allocated(void *ptr, size_t size, int device, void *stream, c10::MempoolId_t pool,
                   const Look &look) {
        TraceEntry made = entry(ptr, size, device, stream, pool);
        made.context_ = gather(RecordContext::STATE);
        std::unique_lock lock(mutex_);
        if (!segments_.cover(made.addr_, size, stream)) {
            lock.unlock();
            record_segments(device, look, made.context_);
            lock.lock();
        }
        live_.insert_or_assign(ptr, made);
        add(TraceEntry::ALLOC, std::move(made));
    }

    void emptied(int device, const Look &look) { record_segments(device, look, gather(RecordContext::ALL)); }

    // Records how the segments have changed since they were last recorded.
    void record_segments(int device, const Look &look, std::shared_ptr<c10::GatheredContext> context) {
        const std::lock_guard looking(look_mutex_);
        Segments now(look());
        const std::lock_guard lock(mutex_);
        const auto add_each = [&](const auto &parts, auto of_pages, auto of_an_allocation) {
            for (const auto &[start, end, stream, pool, is_expandable] : parts) {
                TraceEntry made = entry(reinterpret_cast<void *>(start), end - start, device, stream, pool);
                made.context_ = context;
                add(is_expandable ? of_pages : of_an_allocation, std::move(made));
            }
        };
        add_each(segments_.without(now), TraceEntry::SEGMENT_UNMAP, TraceEntry::SEGMENT_FREE);
        add_each(now.without(segments_), TraceEntry::SEGMENT_MAP, TraceEntry::SEGMENT_ALLOC);
        segments_ = std::move(now);
    }

    // The start or the end of a `record_function`.
    void mark(int device, const std::vector<std::pair<std::string, std::string>> &metadata) {
        AnnotationEntry made(device, 0);
        made.time_.t_ = microseconds();
        made.metadata_.insert(metadata.begin(), metadata.end());
        const std::lock_guard lock(mutex_);
        if (settings_.is_enabled) {
            keep(annotations_, std::move(made));
        }
    }

    void append_marks_to(std::vector<AnnotationEntry> &all) {
        const std::lock_guard lock(mutex_);
        all.insert(all.end(), annotations_.begin(), annotations_.end());
    }

    void freeing(void *ptr) {
        std::unique_lock lock(mutex_);
        auto found = live_.extract(ptr);
        lock.unlock();
        if (found.empty()) {
            return;
        }
        if (auto context = gather(RecordContext::ALL)) {
            found.mapped().context_ = std::move(context);
        }
        lock.lock();
        add(TraceEntry::FREE_REQUESTED, found.mapped());
        add(TraceEntry::FREE_COMPLETED, found.mapped());
    }

    void annotate(void *ptr, const std::string &text) {
        auto context = gather(RecordContext::ALLOC);
        const std::lock_guard lock(mutex_);
        if (const auto found = live_.find(ptr); found != live_.end()) {
            TraceEntry made = found->second;
            made.context_ = std::move(context);
            add(release::ANNOTATE.value(), std::move(made), text);
        }
    }

    // Where the live block at `ptr` was allocated, if that was recorded.
    std::shared_ptr<c10::GatheredContext> context_of(void *ptr) {
        const std::lock_guard lock(mutex_);
        const auto found = live_.find(ptr);
        return found == live_.end() ? nullptr : found->second.context_;
    }

    void ran_out(size_t size, size_t device_free, int device, void *stream) {
        TraceEntry made = entry(reinterpret_cast<void *>(device_free), size, device, stream, {});
        made.context_ = gather(RecordContext::STATE);
        const std::lock_guard lock(mutex_);
        add(TraceEntry::OOM, std::move(made));
    }

    std::vector<TraceEntry> entries() {
        const std::lock_guard lock(mutex_);
        return {entries_.begin(), entries_.end()};
    }

    SegmentInfo describe(const Extent &extent, int device, c10::MempoolId_t pool) {
        SegmentInfo segment;
        segment.device = static_cast<c10::DeviceIndex>(device);
        segment.address = reinterpret_cast<size_t>(extent.ptr);
        segment.total_size = extent.size;
        segment.stream = extent.stream;
        segment.is_large = !extent.is_small;
        segment.owner_private_pool_id = pool;

        size_t end = segment.address;
        const auto add_gap_up_to = [&](size_t start) {
            if (end < start) {
                segment.blocks.emplace_back().size = start - end;
            }
        };
        const std::lock_guard lock(mutex_);
        for (const auto &[ptr, size] : extent.blocks) {
            add_gap_up_to(reinterpret_cast<size_t>(ptr));
            auto &block = segment.blocks.emplace_back();
            block.size = rounded(std::max<size_t>(size, 1));
            block.requested_size = size;
            block.allocated = block.active = true;
            if (const auto found = live_.find(ptr); found != live_.end()) {
                block.context_when_allocated = found->second.context_;
            }
            segment.requested_size += size;
            segment.active_size = segment.allocated_size += block.size;
            end = reinterpret_cast<size_t>(ptr) + block.size;
        }
        add_gap_up_to(segment.address + extent.size);
        return segment;
    }

  private:
    static TraceEntry entry(void *ptr, size_t size, int device, void *stream, c10::MempoolId_t pool) {
        const auto address = reinterpret_cast<size_t>(ptr);
        return {TraceEntry::ALLOC, static_cast<c10::DeviceIndex>(device), address, size, stream, pool, 0};
    }

    // Gathers a stack trace. That takes the GIL, so no lock may be held.
    std::shared_ptr<c10::GatheredContext> gather(RecordContext needed) {
        std::unique_lock lock(mutex_);
        const Settings now = settings_;
        lock.unlock();
        return now.is_enabled && now.gather != nullptr && now.when >= needed ? now.gather() : nullptr;
    }

    void add(TraceEntry::Action action, TraceEntry made, const std::string &metadata = user_metadata) {
        if (!settings_.is_enabled || skipped_.count(action) != 0) {
            return;
        }
        made.action_ = action;
        made.user_metadata_ = metadata;
        made.time_.t_ = microseconds();
        made.compile_context_ = compile_contexts.empty() ? "N/A" : compile_contexts.back();
        if (settings_.when < RecordContext::ALLOC) {
            made.context_ = nullptr;
        }
        keep(entries_, std::move(made));
    }

    template <typename Entry> void keep(std::deque<Entry> &entries, Entry made) const {
        entries.push_back(std::move(made));
        while (entries.size() > std::max<size_t>(settings_.max_entries, 1)) {
            entries.pop_front();
        }
    }

    static int64_t microseconds() {
        const auto now = std::chrono::system_clock::now().time_since_epoch();
        return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    }

    // Taken before `mutex_`. It keeps an older list of segments from being recorded after a newer one.
    std::mutex look_mutex_;
    std::mutex mutex_;
    Settings settings_;
    std::unordered_set<TraceEntry::Action> skipped_;
    std::deque<TraceEntry> entries_;
    std::deque<AnnotationEntry> annotations_;
    Segments segments_;
    // The entry of each live block's allocation.
    std::unordered_map<void *, TraceEntry> live_;
};

} // namespace pageloom
