//! The CPU time of an idle proxy thread, and the latency that its sleeping adds to the next operation.

use crate::part::{PartError, PartResult, Settings};
use crate::sample::Sample;
use crate::support::ring::Ring;
use gin_proxy::{Health, Idle, Kernels, Proxy};
use gin_rt::report::percentile;
use gin_rt::{Config, Transport};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

/// Well past the time after which an idle proxy starts to sleep.
const IDLE_TIME: Duration = Duration::from_millis(5);
/// Well past the time in which the host notices that a launch has ended.
const SETTLING_TIME: Duration = Duration::from_millis(50);
const SAMPLING_TIME: Duration = Duration::from_millis(500);
const FIRST_PUTS: usize = 400;

pub fn measure(settings: &Settings) -> PartResult {
    let [p50, p99] = first_puts(settings, Kernels::Idle)?;
    let [while_running, _] = first_puts(settings, Kernels::Running)?;
    Ok(vec![
        Sample::new("gin.idle.shm", "%", percent_of_a_core(settings, Transport::Shm)?),
        Sample::new("gin.idle.tcp", "%", percent_of_a_core(settings, Transport::Tcp)?),
        Sample::new("gin.idle.first_put", "us", p50),
        Sample::new("gin.idle.first_put_p99", "us", p99),
        Sample::new("gin.idle.put_while_running", "us", while_running),
    ])
}

/// For each run, the mean CPU use of two idle ranks' proxies.
fn percent_of_a_core(settings: &Settings, transport: Transport) -> Result<Vec<f64>, PartError> {
    let mut ranks = gin_rt::run_local(2, &Config::default().transport(transport), |comm| {
        // The proxies must come to rest although nobody waits for this launch.
        let window = comm.window::<u64>(2)?;
        comm.stream().put(1 - comm.rank(), &window, 1, &window, ..1)?;
        thread::sleep(SETTLING_TIME);
        let mut percentages = Vec::new();
        for _ in 0..settings.repeats {
            let before = proxy_seconds()?;
            let started = Instant::now();
            thread::sleep(SAMPLING_TIME);
            percentages.push(100.0 * (proxy_seconds()? - before) / started.elapsed().as_secs_f64());
        }
        comm.stream().synchronize()?;
        comm.host_barrier()?;
        Ok::<_, PartError>(percentages)
    })?;
    Ok(ranks.remove(0))
}

/// The mean CPU time of this process's proxy threads so far.
fn proxy_seconds() -> Result<f64, PartError> {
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
        _ => Err(PartError::Failed(format!("two proxies should have run, not {nanoseconds:?}"))),
    }
}

/// Each run's p50 and p99 of the time that a put takes after a pause. `kernels` is what the proxy is told
/// meanwhile. If they are idle, the time includes waking it.
fn first_puts(settings: &Settings, kernels: Kernels) -> Result<[Vec<f64>; 2], PartError> {
    let (mut ring, engine) = Ring::with_engine(2)?;
    let with_a_gpu = Idle { spin: false, share_cores: false };
    let health = Arc::new(Health::default());
    let proxy = Proxy::spawn("idle proxy".into(), engine, with_a_gpu, health.clone())?;
    let mut p50 = Vec::new();
    let mut p99 = Vec::new();
    for _ in 0..settings.repeats {
        let mut times = Vec::new();
        for _ in 0..FIRST_PUTS {
            health.activity.set_running(kernels == Kernels::Running);
            thread::sleep(IDLE_TIME);
            let started = Instant::now();
            health.activity.set_running(true); // As a launch does.
            ring.post(&[1], &[0])?;
            while !ring.is_complete() {
                if started.elapsed() > Duration::from_secs(10) {
                    return Err(PartError::Failed("the proxy did not wake".into()));
                }
                thread::yield_now();
            }
            times.push(started.elapsed().as_secs_f64() * 1e6);
        }
        p50.push(percentile(&mut times, 50));
        p99.push(percentile(&mut times, 99));
    }
    ring.verify(proxy.ask(|engine| Some(engine.dispatcher().transport().seen)).recv()?)?;
    Ok([p50, p99])
}
