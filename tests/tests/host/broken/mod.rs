//! The conformance suite against backends that each break one term of the contract.

mod backend;

use pageloom::hal::Device;
use pageloom::hal::conformance::{Outcome, cases};

use backend::Broken;

/// Declares each fault once, with the case that must catch it, or as one that none can.
macro_rules! faults {
    (caught { $($case:ident: $($caught:ident),*;)* } unseen { $($unseen:ident),* $(,)? }) => {
        /// An *upload* is `copy_to_device`, a *download* `copy_to_host`, a *copy* `copy_on_device`.
        #[derive(Clone, Copy, Debug, PartialEq)]
        enum Fault { $($($caught,)*)* $($unseen,)* }
        const CAUGHT: &[(Fault, &str)] = &[$($((Fault::$caught, stringify!($case)),)*)*];
        const UNSEEN: &[Fault] = &[$(Fault::$unseen),*];
    };
}

faults! {
    caught {
        a_clone_is_the_same_backend: NameIsEmpty, IdChanges;
        a_device_is_described_alike_each_time: OpenWorksOnce, OpenChangesTheUuid;
        granularity_is_a_power_of_two_for_every_size:
            GranularityIsNoPowerOfTwo, RecommendedIsBelowTheMinimum;
        reservations_are_aligned_and_disjoint: ReserveIsMisaligned, ReservationsOverlap;
        the_smallest_page_can_be_mapped:
            GranularityIsTooFine, MapDoesNothing, SetAccessDoesNothing, UploadDoesNothing,
            DownloadDoesNothing;
        a_reservation_can_be_mapped_to_its_end: ReserveIsShort;
        pages_share_no_byte: CreatedPagesOverlap;
        a_new_mapping_has_no_access: MapGrantsAccess, MapRevivesOldAccess, GetAccessIsConstant;
        contents_follow_a_page_to_a_new_address:
            CreateIsShort, CreatePanics, ReleaseFails, MapLosesContents, UnmapFails,
            UnmapLosesContents;
        an_address_can_be_mapped_again: UnmapDoesNothing;
        neighbours_have_their_own_access:
            SetAccessNeverLowers, SetAccessLosesContents, SetAccessReachesTheNeighbours;
        unmapping_leaves_the_neighbours: UnmapTakesTheNeighbours;
        a_fresh_thread_can_map: CreateNeedsTheFirstThread;
        an_alias_shares_its_bytes: AliasHasOtherMemory;
        an_alias_has_its_own_access: SetAccessReachesAliases;
        exported_memory_outlives_its_creator: ReleaseEmptiesExports, ImportIsMissing, ImportIsEmpty;
        an_import_sees_later_writes: ExportIsACopy, ImportIsACopy;
        a_descriptor_is_close_on_exec: ExportIsInherited;
        a_peer_reads_what_it_was_granted:
            DeviceCountIsTooHigh, MapGrantsPeersAccess, SetAccessIgnoresTheAccessor,
            GetAccessIgnoresTheAccessor, PeerAccessIsOnlyClaimed, PeerAccessReplacesTheOwners,
            WaitOnStreamIgnoresPeers;
        stream_ids_are_never_reused:
            StreamsAreOne, StreamIdsAreReused, StreamIdChanges, IsAlwaysCapturing;
        streams_and_fences_can_be_destroyed: DestroyStreamFails, DestroyFenceFails;
        an_unrecorded_fence_has_passed: NewFenceHasNotPassed;
        a_stream_can_be_waited_for:
            SynchronizeStreamReturnsEarly, CopyDoesNothing, CopyGoesBackwards;
        a_wait_for_the_device_covers_every_stream:
            SynchronizeDeviceDoesNothing, SynchronizeDeviceSkipsAStream;
        a_device_fence_covers_every_stream: DeviceFenceCoversNothing;
        a_fence_covers_the_work_before_it:
            RecordDoesNothing, RecordWorksOnce, QueryAlwaysPasses, QueryNeverPasses,
            WaitOnHostDoesNothing;
        fences_keep_their_own_points: FencesAreOne;
        a_stream_waits_for_a_fence_as_it_was_recorded:
            WaitOnStreamDoesNothing, RecordMovesTheWaiters, DestroyFenceFreesItsWaiters;
        work_outlives_its_stream:
            DestroyStreamDropsItsWork, FenceDiesWithItsStream,
            SynchronizeDeviceSkipsDestroyedStreams;
        a_copy_touches_only_its_bytes:
            UploadIsShort, UploadOverruns, DownloadIsShort, DownloadOverruns, CopyIsShort,
            CopyOverruns;
        copies_keep_their_streams_order:
            UploadJumpsTheQueue, DownloadJumpsTheQueue, CopyJumpsTheQueue;
        a_copy_spans_mappings: CopyStopsAtAMappingsEnd;
        rows_skip_the_bytes_between_them: UploadIgnoresTheStride, DownloadIgnoresTheStride;
        plain_device_memory_holds_bytes: AllocateIsShort, AllocateIsMisaligned, DeallocateFails;
        plain_allocations_are_disjoint: AllocationsOverlap;
        pinned_memory_is_the_hosts_too: PinnedMemoryIsNotTheHosts;
        shared_memory_is_the_hosts_too: SharedMemoryIsNotTheHosts;
        too_much_has_the_right_error_kind:
            ReserveHasTheWrongErrorKind, CreateHasTheWrongErrorKind, FailedCreateKeepsMemory;
        too_much_plain_memory_has_the_right_error_kind: AllocateHasTheWrongErrorKind;
        free_bytes_fall_when_memory_is_made:
            FreeBytesNeverChange, FreeBytesAreTheUsedOnes, OpenUnderstatesTheSize;
        released_memory_comes_back: ReleaseDoesNothing;
        deallocated_memory_comes_back: DeallocateDoesNothing;
        freed_addresses_come_back: FreeDoesNothing, FreeFails;
    }
    unseen {
        IdIsAnotherBackends, DeviceCountIsTooLow, PeerAccessIsDenied, OpenOverstatesTheSize,
        OpenOpensEveryDevice, CreateIgnoresTheLocation, MapHasTheWrongErrorKind,
        ReadOnlyIsNotEnforced, IsNeverCapturing, DestroyStreamDoesNothing, DestroyFenceDoesNothing,
        DeallocateLeaksPinnedMemory, UnmapWaitsForTheDevice, QueryBlocks, WaitOnStreamBlocks,
    }
}

/// The outcome of each case that is `wanted`, on a device with `fault`.
fn outcomes(fault: Option<Fault>, wanted: impl Fn(&str) -> bool) -> Vec<(&'static str, Outcome)> {
    // With three devices, the neighbour of the second is the one that does not exist.
    let index = u32::from(fault == Some(Fault::DeviceCountIsTooHigh));
    let device =
        Device::open(Broken::new(fault), index).unwrap_or_else(|e| panic!("{fault:?}: {e}"));
    let cases = cases().into_iter().filter(|case| wanted(case.name()));
    cases.map(|case| (case.name(), case.run(&device))).collect()
}

#[test]
fn the_wrapper_passes_every_case_while_it_has_no_fault() {
    for (case, outcome) in outcomes(None, |_| true) {
        assert_eq!(outcome, Outcome::Passed, "{case}");
    }
}

#[test]
fn a_device_without_virtual_memory_skips_only_the_cases_that_need_it() {
    let device = Device::open_plain(Broken::new(None), 0).unwrap();
    let mut passed = Vec::new();
    for case in cases() {
        match case.run(&device) {
            Outcome::Passed => passed.push(case.name()),
            Outcome::Skipped(why) => assert!(why.starts_with("the backend claims"), "{why}"),
            Outcome::Failed(why) => panic!("{}: {why}", case.name()),
        }
    }
    assert!(passed.contains(&"copies_keep_their_streams_order"), "{passed:?}");
}

#[test]
fn each_fault_fails_the_case_that_is_meant_for_it() {
    let mut missed = Vec::new();
    for &(fault, case) in CAUGHT {
        match &outcomes(Some(fault), |name| name == case)[..] {
            [(_, Outcome::Failed(why))] => println!("{fault:?}: {why:.120}"),
            outcomes => missed.push(format!("{fault:?}: {outcomes:?}")),
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
    println!("the suite catches {} broken backends", CAUGHT.len());
}

/// A fault that a new case catches belongs in the other list, and leaves docs/design/adding-a-backend.md.
#[test]
fn the_faults_that_the_docs_call_unseen_fail_no_case() {
    for &fault in UNSEEN {
        for (case, outcome) in outcomes(Some(fault), |_| true) {
            assert!(!matches!(outcome, Outcome::Failed(_)), "{fault:?} fails {case}: {outcome:?}");
        }
    }
    println!("the suite cannot catch {} broken backends", UNSEEN.len());
}
