// Each query keeps a running softmax over its pages, in position order. Vector lanes are positions or
// channels and never parts of one sum, so a query's result does not depend on which others it is tiled with.
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "kernels.h"
#include "parallel.h"
#include "vector.h"

namespace kvactors {
namespace {

constexpr int VECTORS = PAGE / LANES;
constexpr int TEAM_QUERIES = 96;
constexpr float LOWEST = std::numeric_limits<float>::lowest();

// A softmax in progress. Its weighted sum of values is kept apart, as its width varies.
struct Softmax {
    float largest, sum;
};

// A run of rows, in block table order, that start on the same page. What they share is read once.
struct Team {
    int first, end, pages;
};

// Which positions of which page a row sees, at one index of its block table.
struct View {
    int page, first, end;
    bool operator==(const View& other) const {
        return page == other.page && first == other.first && end == other.end;
    }
};

int split_of(int index) { return index / SEGMENT % SPLITS; }
int splits_in(int pages) { return std::min(SPLITS, ceil_div(pages, SEGMENT)); }
int pages_of(Place place) { return place.position / PAGE + 1; }

void check_tables(const Attention& op) {
    for (int row = 0; row < op.rows; row++) {
        const Place place = op.places[row];
        if (place.position < 0 || place.table < 0 || pages_of(place) > op.table_entries - place.table) {
            throw std::out_of_range("position " + std::to_string(place.position) +
                                    " is outside its block table");
        }
        const int32_t* table = op.tables + place.table;
        const auto outside = [&](int32_t page) { return page < 0 || page >= op.pages; };
        const bool same_table = row > 0 && op.places[row - 1].table == place.table;
        const int checked = same_table ? std::min(pages_of(op.places[row - 1]), pages_of(place)) : 0;
        if (std::any_of(table + checked, table + pages_of(place), outside)) {
            throw std::out_of_range("a block table names a page outside the cache");
        }
    }
}

// A query or key head after its norm and RoPE, times `scale`.
void prepare_head(const Attention& op, int row, int head, float scale, float* __restrict to) {
    const int size = op.head_size, half = op.rotated / 2;
    const float* from = op.qkv + (size_t(row) * (op.heads + 2 * op.kv_heads) + head) * size;
    if (op.gains) {
        const float factor = inverse_rms(from, size, op.epsilon),
                    *gain = op.gains + (head >= op.heads) * size;
        for (int i = 0; i < size; i++) to[i] = from[i] * factor * gain[i];
    } else {
        std::copy_n(from, size, to);
    }
    const float *cos = op.rope + size_t(row) * op.rotated, *sin = cos + half;
    for (int i = 0; i < half; i++) {
        const float a = to[i], b = to[half + i];
        to[i] = a * cos[i] - b * sin[i];
        to[half + i] = b * cos[i] + a * sin[i];
    }
    for (int i = 0; i < size; i++) to[i] *= scale;
}

template <class KV>
void write_kv(const Attention& op, int row, int kv_head) {
    const int size = op.head_size, width = op.value_width(), slot = op.places[row].position % PAGE;
    KV* keys =
        static_cast<KV*>(op.cache) + op.block_at(op.places[row], op.places[row].position / PAGE, kv_head);
    thread_local Scratch<float> scratch;
    float* head = scratch.reserve(width);
    std::fill(head + size, head + width, 0.f);

    prepare_head(op, row, op.heads + kv_head, 1, head);
    for (int at = 0; at < size; at += LANES) {
        KV narrowed[LANES];
        narrow(narrowed, widen(head + at));
        for (int i = 0; i < std::min(LANES, size - at); i++) keys[(at + i) * PAGE + slot] = narrowed[i];
    }
    const size_t value_head = size_t(row) * (op.heads + 2 * op.kv_heads) + op.heads + op.kv_heads + kv_head;
    std::copy_n(op.qkv + value_head * size, size, head);
    for (int at = 0; at < width; at += LANES)
        narrow(keys + size * PAGE + slot * width + at, widen(head + at));
}

// sums[r] += the sum over k of a[r][k] * b[k], where b[k] has PAGE elements. `ahead` is the next b.
template <int ROWS, class KV>
inline void multiply(const float* a, int a_stride, const KV* b, const KV* ahead, int b_stride, int depth,
                     Floats (&sums)[ROWS][VECTORS]) {
    KV_KEEP_LOOP for (int k = 0; k < depth; k++, b += b_stride, ahead += b_stride) {
        __builtin_prefetch(ahead, 0, 2);
        Floats factors[ROWS];
        KV_UNROLL for (int r = 0; r < ROWS; r++) factors[r] = splat(a[r * a_stride + k]);
        KV_UNROLL for (int v = 0; v < VECTORS; v++) {
            const Floats values = widen(b + v * LANES);
            KV_UNROLL for (int r = 0; r < ROWS; r++) sums[r][v] = fma(factors[r], values, sums[r][v]);
        }
    }
}

// Turns a page's scores into weights, and brings a softmax and its weighted sum to their scale.
inline void weigh(float* scores, View view, Softmax& softmax, float* weighted, int width) {
    std::fill(scores, scores + view.first, LOWEST);
    std::fill(scores + view.end, scores + PAGE, LOWEST);
    Floats values[VECTORS];
    KV_UNROLL for (int v = 0; v < VECTORS; v++) values[v] = widen(scores + v * LANES);
    if (const float largest = fold(values, larger); largest > softmax.largest) {
        const Floats shrink = exp(splat(softmax.largest - largest));
        for (int at = 0; at < width; at += LANES) store(weighted + at, widen(weighted + at) * shrink);
        softmax = {largest, softmax.sum * shrink[0]};
    }
    KV_UNROLL for (int v = 0; v < VECTORS; v++) {
        values[v] = exp(values[v] - softmax.largest);
        store(scores + v * LANES, values[v]);
    }
    softmax.sum += fold(values, add);
}

// Takes one block into the softmaxes of ROWS queries.
template <int ROWS, class KV>
void attend_tile(const Attention& op, const KV* block, const KV* ahead, View view, const float* queries,
                 Softmax* softmaxes, float* weighted) {
    const int size = op.head_size, width = op.value_width();
    alignas(64) float scores[ROWS][PAGE];
    Floats dots[ROWS][VECTORS] = {};
    multiply(queries, size, block, ahead, PAGE, size, dots);
    KV_UNROLL for (int r = 0; r < ROWS; r++) {
        KV_UNROLL for (int v = 0; v < VECTORS; v++) store(scores[r] + v * LANES, dots[r][v]);
    }
    KV_KEEP_LOOP for (int r = 0; r < ROWS; r++)
        weigh(scores[r], view, softmaxes[r], weighted + r * width, width);
    for (int channel = 0; channel < width; channel += PAGE) {
        Floats sums[ROWS][VECTORS];
        float* to = weighted + channel;
        KV_UNROLL for (int r = 0; r < ROWS; r++) {
            KV_UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = widen(to + r * width + v * LANES);
        }
        const int start = size * PAGE + view.first * width + channel;
        multiply(&scores[0][0] + view.first, PAGE, block + start, ahead + start, width, view.end - view.first,
                 sums);
        KV_UNROLL for (int r = 0; r < ROWS; r++) {
            KV_UNROLL for (int v = 0; v < VECTORS; v++) store(to + r * width + v * LANES, sums[r][v]);
        }
    }
}

template <class KV>
void attend_block(const Attention& op, const KV* block, const KV* ahead, View view, int count,
                  const float* queries, Softmax* softmaxes, float* weighted) {
    if constexpr (std::is_same_v<KV, Half>) {
        if (count > 3 * ATTENTION_ROWS) {  // Then it pays to convert the block once, and not for each tile.
            thread_local Scratch<float> scratch;
            const size_t size = op.block_size();
            float* wide = scratch.reserve(size);
            for (size_t at = 0; at < size; at += PAGE) {
                __builtin_prefetch(ahead + at, 0, 2);
                KV_UNROLL for (int i = 0; i < PAGE; i += LANES) store(wide + at + i, widen(block + at + i));
            }
            return attend_block<float>(op, wide, wide, view, count, queries, softmaxes, weighted);
        }
    }
    for_each_tile<ATTENTION_ROWS>(count, [&](int first, auto size) {
        attend_tile<size>(op, block, ahead, view, queries + first * op.head_size, softmaxes + first,
                          weighted + first * op.value_width());
    });
}

// One call's plan and working memory. A `rank` is a row's index in block table order.
template <class KV>
class Batch {
public:
    explicit Batch(const Attention& op) : op_(op), group_(op.heads / op.kv_heads), width_(op.value_width()) {
        sort_rows();
        form_teams();
        thread_local Scratch<float> queries, weighted;
        thread_local Scratch<Softmax> softmaxes;
        const size_t count = size_t(op.queries) * op.heads;
        queries_ = queries.reserve(count * op.head_size);
        softmaxes_ = softmaxes.reserve(count * splits_);
        weighted_ = weighted.reserve(count * splits_ * width_);
    }

    void run(Threads threads) {
        const int rows = op_.rows, queries = op_.queries, kv_heads = op_.kv_heads, teams = int(teams_.size());
        for_each(threads, kv_heads * rows, 6, [&](int item) {
            const int kv_head = item / rows, row = item % rows;
            write_kv<KV>(op_, row, kv_head);
            if (row < queries) prepare_queries(kv_head, row);
        });
        for_each(threads, kv_heads * splits_ * teams, 1, [&](int item) {
            attend(item / teams / splits_, item / teams % splits_, teams_[item % teams]);
        });
        for_each(threads, kv_heads * queries, 24, [&](int item) { merge(item / queries, item % queries); });
    }

private:
    Place place(int rank) const { return op_.places[order_[rank]]; }
    // The first of a row's queries for one KV head, among all queries or all softmaxes.
    size_t query_at(int kv_head, int rank) const { return (size_t(kv_head) * op_.queries + rank) * group_; }
    size_t softmax_at(int kv_head, int split, int rank) const {
        return query_at(kv_head * splits_ + split, rank);
    }

    // Makes neighbours of the rows that share the most pages.
    void sort_rows() {
        order_.resize(op_.queries);
        std::iota(order_.begin(), order_.end(), 0);
        std::sort(order_.begin(), order_.end(), [&](int left, int right) {
            const Place a = op_.places[left], b = op_.places[right];
            const int32_t *first = op_.tables + a.table, *second = op_.tables + b.table;
            const int common = a.table == b.table ? 0 : std::min(pages_of(a), pages_of(b));
            const auto [x, y] = std::mismatch(first, first + common, second);
            return x != first + common ? *x < *y : a.position < b.position;
        });
    }

    void form_teams() {
        const auto first_page = [&](int rank) { return op_.tables[place(rank).table]; };
        for (int rank = 0; rank < op_.queries; rank++) {
            if (rank == 0 || first_page(rank) != first_page(rank - 1) ||
                (rank - teams_.back().first) * group_ >= TEAM_QUERIES) {
                teams_.push_back({rank, rank, 0});
            }
            Team& team = teams_.back();
            team = {team.first, rank + 1, std::max(team.pages, pages_of(place(rank)))};
            splits_ = std::max(splits_, splits_in(team.pages));
        }
    }

    void prepare_queries(int kv_head, int rank) {
        float* to = queries_ + query_at(kv_head, rank) * op_.head_size;
        for (int i = 0; i < group_; i++) {
            prepare_head(op_, order_[rank], kv_head * group_ + i, op_.scale, to + i * op_.head_size);
        }
    }

    // Its `end` is 0 if the row sees nothing there.
    View view(int rank, int index) const {
        const Place at = place(rank);
        const int first = std::max(op_.first_seen(at) - index * PAGE, 0);
        const int end = std::min(at.position - index * PAGE, PAGE - 1) + 1;
        return first < end ? View{op_.tables[at.table + index], first, end} : View{};
    }

    void attend(int kv_head, int split, Team team) {
        if (split >= splits_in(team.pages)) return;
        const size_t start = softmax_at(kv_head, split, team.first), count = (team.end - team.first) * group_;
        std::fill_n(softmaxes_ + start, count, Softmax{LOWEST, 0});
        std::fill_n(weighted_ + start * width_, count * width_, 0.f);
        const KV* cache = static_cast<const KV*>(op_.cache);
        for (int index = split * SEGMENT, next; index < team.pages; index = next) {
            next = index + 1 + (split_of(index + 1) == split ? 0 : (SPLITS - 1) * SEGMENT);
            for (int rank = team.first, end; rank < team.end; rank = end) {
                const View seen = view(rank, index);
                for (end = rank + 1; end < team.end && view(end, index) == seen;) end++;
                if (seen.end == 0) continue;
                const KV* block = cache + op_.block_at(place(rank), index, kv_head);
                const KV* ahead =
                    next < pages_of(place(rank)) ? cache + op_.block_at(place(rank), next, kv_head) : block;
                const size_t at = softmax_at(kv_head, split, rank);
                attend_block(op_, block, ahead, seen, (end - rank) * group_,
                             queries_ + query_at(kv_head, rank) * op_.head_size, softmaxes_ + at,
                             weighted_ + at * width_);
            }
        }
    }

    // Joins the splits of each of a row's queries, first to last.
    void merge(int kv_head, int rank) {
        const int splits = splits_in(pages_of(place(rank))), size = op_.head_size;
        for (int i = 0; i < group_; i++) {
            float largest = LOWEST, sum = 0;
            for (int split = 0; split < splits; split++) {
                largest = larger(softmaxes_[softmax_at(kv_head, split, rank) + i].largest, largest);
            }
            float* __restrict y = op_.y + (size_t(order_[rank]) * op_.heads + kv_head * group_ + i) * size;
            std::fill_n(y, size, 0.f);
            for (int split = 0; split < splits; split++) {
                const size_t at = softmax_at(kv_head, split, rank) + i;
                const float weight = exp(splat(softmaxes_[at].largest - largest))[0];
                sum += weight * softmaxes_[at].sum;
                for (int channel = 0; channel < size; channel++)
                    y[channel] += weight * weighted_[at * width_ + channel];
            }
            const float inverse = 1 / sum;
            for (int channel = 0; channel < size; channel++) y[channel] *= inverse;
        }
    }

    const Attention& op_;
    const int group_, width_;
    int splits_ = 1;
    std::vector<int> order_;
    std::vector<Team> teams_;
    float* queries_;
    Softmax* softmaxes_;
    float* weighted_;
};

}  // namespace

void run(const Attention& op, Threads threads) {
    check_tables(op);
    op.half ? Batch<Half>(op).run(threads) : Batch<float>(op).run(threads);
}

}  // namespace kvactors
