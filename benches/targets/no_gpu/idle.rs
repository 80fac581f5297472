//! What an idle proxy costs, and what its napping costs the next operation.

use super::ring::Ring;
use crate::sample::{Bench, Sample, Samples, Stop};
use gin_proxy::{Idle, Proxy};
use gin_rt::report::percentile;
use gin_rt::{Config, Transport};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

/// Well past the time after which a proxy naps.
const REST: Duration = Duration::from_millis(5);
const WATCHED: Duration = Duration::from_millis(500);
const FIRST_PUTS: usize = 400;

pub fn measure(bench: &Bench) -> Samples {
    let [p50, p99] = first_puts(bench)?;
    Ok(vec![
        Sample::new("gin.idle.shm", "%", shares_of_a_core(bench, Transport::Shm)?),
        Sample::new("gin.idle.tcp", "%", shares_of_a_core(bench, Transport::Tcp)?),
        Sample::new("gin.idle.first_put", "us", p50),
        Sample::new("gin.idle.first_put_p99", "us", p99),
    ])
}

/// The mean of two ranks' proxies, in each run.
fn shares_of_a_core(bench: &Bench, transport: Transport) -> Result<Vec<f64>, Stop> {
    let mut ranks = gin_rt::run_local(2, &Config::default().transport(transport), |comm| {
        let _window = comm.window::<u64>(1)?;
        thread::sleep(REST);
        let share = |_| {
            let before = proxy_seconds()?;
            let started = Instant::now();
            thread::sleep(WATCHED);
            Ok(100.0 * (proxy_seconds()? - before) / started.elapsed().as_secs_f64())
        };
        (0..bench.repeats).map(share).collect::<Result<Vec<_>, Stop>>()
    })?;
    Ok(ranks.remove(0))
}

/// The mean CPU time of this process's proxy threads so far.
fn proxy_seconds() -> Result<f64, Stop> {
    let mut nanoseconds = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        if fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("gin-proxy")) {
            let statistics = fs::read_to_string(task.join("schedstat"))?;
            nanoseconds.push(statistics.split(' ').next().unwrap_or_default().parse::<f64>()?);
        }
    }
    match nanoseconds[..] {
        [first, second] if first > 0.0 => Ok((first + second) / 2e9),
        _ => Err(Stop::Failed(format!("two proxies should have run, not {nanoseconds:?}"))),
    }
}

/// Each run's p50 and p99 of the whole time from a post until its completion.
fn first_puts(bench: &Bench) -> Result<[Vec<f64>; 2], Stop> {
    let (mut ring, engine) = Ring::with_engine(2)?;
    let as_beside_a_gpu = Idle { spin: false, share_cores: false };
    let proxy = Proxy::spawn("napping proxy".into(), engine, as_beside_a_gpu, Arc::default())?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..bench.repeats {
        let mut times = Vec::new();
        for _ in 0..FIRST_PUTS {
            // The kernel may end this sleep along with a nap, and the post must not come in step with those.
            thread::sleep(REST);
            let due = Instant::now() + Duration::from_micros(random.u64(..1000));
            while Instant::now() < due {}
            let started = Instant::now();
            ring.post(&[1], &[0])?;
            while !ring.is_complete() {
                if started.elapsed() > Duration::from_secs(10) {
                    return Err(Stop::Failed("the proxy did not wake".into()));
                }
                thread::yield_now();
            }
            times.push(started.elapsed().as_secs_f64() * 1e6);
        }
        runs[0].push(percentile(&mut times, 50));
        runs[1].push(percentile(&mut times, 99));
    }
    ring.verify(proxy.ask(|engine| Some(engine.dispatcher().transport().seen)).recv()?)?;
    Ok(runs)
}
