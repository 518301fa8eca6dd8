// The segments that a history has recorded, and how they differ from Pageloom's current pages.
//
// The adapter is not told when pages move. So it compares the two lists whenever a block lies outside the
// recorded segments, the cache is emptied, or a snapshot is taken.

#pragma once

#include <c10/core/Allocator.h>

#include <algorithm>
#include <map>
#include <vector>

namespace pageloom {

struct Segment {
    size_t start, end;
    void *stream;
    c10::MempoolId_t pool;
    // True for a run of pages, which can grow and shrink. False for a single allocation.
    bool is_expandable;

    bool continues_as(const Segment &other) const {
        const bool is_alike = stream == other.stream && pool == other.pool &&
                              is_expandable == other.is_expandable;
        return is_alike && (is_expandable || (start == other.start && end == other.end));
    }
};

class Segments {
  public:
    Segments() = default;

    explicit Segments(const std::vector<Segment> &all) {
        for (const Segment &each : all) {
            by_end_.emplace(each.end, each);
        }
    }

    bool cover(size_t start, size_t size, void *stream) const {
        const auto found = by_end_.upper_bound(start);
        return found != by_end_.end() && found->second.start <= start &&
               start + size <= found->first && found->second.stream == stream;
    }

    // The parts of these segments that `others` lack.
    std::vector<Segment> without(const Segments &others) const {
        std::vector<Segment> parts;
        for (auto [end, rest] : by_end_) {
            const Segment whole = rest;
            auto other = others.by_end_.upper_bound(rest.start);
            for (; other != others.by_end_.end() && other->second.start < end; ++other) {
                if (whole.continues_as(other->second)) {
                    if (rest.start < other->second.start) {
                        parts.emplace_back(rest).end = other->second.start;
                    }
                    rest.start = std::min(end, other->first);
                }
            }
            if (rest.start < end) {
                parts.push_back(rest);
            }
        }
        return parts;
    }

  private:
    std::map<size_t, Segment> by_end_;
};

} // namespace pageloom
