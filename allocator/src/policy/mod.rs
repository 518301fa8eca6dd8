//! What a miss does. Nothing here calls a driver, takes a lock or reads a clock.

mod budget;
mod planner;
mod table;
#[cfg(all(test, feature = "host"))]
mod tests;

pub(crate) use budget::{Budget, MAPPINGS_PER_PAGE};
pub(crate) use planner::{
    Ask, Plan, Readiness, Run, Site, plan, plan_in_place, plan_release, plan_single_use,
};
pub(crate) use table::{HEAP_COUNT, Heap, MEDIUM, SMALL, Table};
