//! The tests that need the host backend: held-back work, injected faults, and the process's life.

mod backend;
mod broken;
mod defaults;
mod device_order;
mod every_fault;
mod everyday;
mod faults;
mod fixed;
mod forks;
mod gate;
mod growable;
mod guard;
mod headroom;
mod in_place;
mod layers;
mod locks;
mod model;
mod ordering;
mod peers;
mod policy;
mod process;
mod refusals;
mod resources;
mod share;
mod sleep;
mod spill;
