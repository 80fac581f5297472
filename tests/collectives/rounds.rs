//! Helpers that check exchanges which run back to back, with nothing but the stream's order between
//! them.

use bytemuck::Pod;
use fastrand::Rng;
use gin_rt::{
    Communicator, Config, ErrorKind, Job, Memory, Result, Stream, Team, Transport, Window,
};
use std::fmt::Debug;

/// What a window holds before an exchange, and what it must hold afterwards.
pub struct Contents<T> {
    pub before: Vec<T>,
    pub after: Vec<T>,
}

/// Bytes that depend on all of `key`.
pub fn noise(key: [usize; 4], len: usize) -> impl Iterator<Item = u8> {
    let mut rng = Rng::with_seed(key.into_iter().fold(0, |seed, it| seed * 8191 + it as u64));
    (0..len).map(move |_| rng.u8(..))
}

/// Queues `rounds` exchanges. Before each, the stream overwrites the windows, and after each it saves
/// them, so a peer that writes too early or too late spoils the result.
///
/// With `replays`, that is a graph, and each replay has new values. `contents` takes the round, counted
/// over all replays.
pub fn check_rounds<T: Pod + PartialEq + Debug>(
    comm: &Communicator,
    windows: &[Window<T>],
    (rounds, replays): (usize, Option<usize>),
    contents: impl Fn(usize) -> Vec<Contents<T>>,
    mut exchange: impl FnMut(&Stream, usize) -> Result<()>,
) -> Result<()> {
    let stream = comm.stream();
    let me = comm.rank();
    let len: usize = windows.iter().map(|window| window.len()).sum();
    let tape = comm.window::<T>(rounds * len)?;
    let wind = |round: usize, saves: bool| {
        stream.group(|| {
            windows.iter().try_fold(round * len, |start, window| {
                let end = start + window.len();
                match saves {
                    true => stream.put(me, &tape, start, window, ..)?,
                    false => stream.put(me, window, 0, &tape, start..end)?,
                }
                Result::<_>::Ok(end)
            })?;
            Ok(())
        })
    };
    let mut queue = || {
        (0..rounds).try_for_each(|round| {
            wind(round, false)?;
            exchange(stream, round)?;
            wind(round, true)
        })
    };
    let graph = replays.map(|_| stream.capture(&mut queue)).transpose()?;
    comm.host_barrier()?; // On a GPU, making a graph can wait for another rank's running kernel.
    for pass in 0..replays.unwrap_or(1) {
        let all: Vec<_> = (pass * rounds..).take(rounds).flat_map(&contents).collect();
        tape.write(0, &Vec::from_iter(all.iter().flat_map(|it| it.before.iter().copied())))?;
        graph.as_ref().map_or_else(&mut queue, |graph| stream.replay(graph))?;
        stream.synchronize()?;
        let mut saved = tape.to_vec()?.into_iter();
        for (number, Contents { after, .. }) in all.iter().enumerate() {
            let round = number / windows.len();
            let window = number % windows.len();
            for (index, (expected, got)) in after.iter().zip(&mut saved).enumerate() {
                assert_eq!(
                    got, *expected,
                    "rank {me}, pass {pass}, round {round}, window {window}, element {index}"
                );
            }
        }
    }
    comm.host_barrier()
}

/// All ranks, or for every third seed this rank's of two teams whose ranks are mixed. Odd seeds shuffle
/// the members. It also gives a generator that is the same on all the team's members.
pub fn random_team(comm: &Communicator, seed: u64) -> Result<(Team, Rng)> {
    let mut rng = Rng::with_seed(seed);
    let colours = Vec::from_iter((0..comm.world_size()).map(|_| seed % 3 == 2 && rng.bool()));
    let own = colours[comm.rank()];
    let mut ranks = Vec::from_iter((0..colours.len()).filter(|&rank| colours[rank] == own));
    if seed % 2 == 1 {
        Rng::with_seed(seed).shuffle(&mut ranks);
    }
    Ok((comm.team(&ranks)?, Rng::with_seed(rng.u64(..) ^ u64::from(own))))
}

/// `D` numbers whose product is `product`.
pub fn random_factors<const D: usize>(rng: &mut Rng, mut product: usize) -> [usize; D] {
    let mut factors = [1; D];
    let mut prime = 2;
    while product > 1 {
        if product.is_multiple_of(prime) {
            factors[rng.usize(..D)] *= prime;
            product /= prime;
        } else {
            prime += 1;
        }
    }
    factors
}

/// The coordinates of an array's points as they lie in memory. `order` has the fastest dimension first.
pub fn points_in_memory<const D: usize>(
    first: [isize; D],
    shape: [usize; D],
    order: [usize; D],
) -> Vec<[isize; D]> {
    let point = |mut index: usize| {
        let mut point = first;
        for dimension in order {
            point[dimension] += (index % shape[dimension]) as isize;
            index /= shape[dimension];
        }
        point
    };
    (0..shape.iter().product()).map(point).collect()
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// The error says that calls disagree, and has each of `sides`.
#[track_caller]
pub fn assert_mismatch<T: Debug>(outcome: Result<T>, sides: &[&str]) {
    let error = outcome.unwrap_err();
    let names_all = sides.iter().all(|side| error.to_string().contains(side));
    assert!(error.kind() == ErrorKind::Mismatch && names_all, "{error:?} lacks {sides:?}");
}

/// Runs the calling `test` again in two processes, as ranks on the direct path, and there `body`.
pub fn in_two_processes(test: &str, body: impl FnOnce(&Communicator) -> Result<()>) {
    if std::env::var_os("GIN_RANK").is_some() {
        let config = Config::default().transport(Transport::Direct);
        return body(&Communicator::connect(&Job::from_env().unwrap(), &config).unwrap()).unwrap();
    }
    let mut gin = std::process::Command::new(env!("CARGO_BIN_EXE_gin"));
    gin.args(["run", "-n", "2", "--"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test]);
    let output = gin.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.matches("1 passed").count() == 2, "{text}");
}

/// A window on this process's own memory, which another cannot map.
pub fn unmapped_window<T: Pod>(comm: &Communicator, len: usize) -> Result<Window<T>> {
    let mut memory = vec![0u128; (len * size_of::<T>()).div_ceil(16)];
    // SAFETY: the window owns the vector, and no reference to its elements remains.
    let window = unsafe { comm.register(Memory::Host, memory.as_mut_ptr().cast(), len, memory) }?;
    assert!(window.registration().contains("staged"), "{}", window.registration());
    Ok(window)
}
